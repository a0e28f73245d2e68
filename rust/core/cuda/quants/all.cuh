// Every weight type, under the name that GGUF gives it.
#pragma once
#include "quants/floats.cuh"
#include "quants/iq4_nl.cuh"
#include "quants/iq4_xs.cuh"
#include "quants/mxfp4.cuh"
#include "quants/nvfp4.cuh"
#include "quants/pq2_0.cuh"
#include "quants/ptq1_0.cuh"
#include "quants/q1_0.cuh"
#include "quants/q2_0.cuh"
#include "quants/q2_k.cuh"
#include "quants/q3_k.cuh"
#include "quants/q4_0.cuh"
#include "quants/q4_1.cuh"
#include "quants/q4_k.cuh"
#include "quants/q5_0.cuh"
#include "quants/q5_1.cuh"
#include "quants/q5_k.cuh"
#include "quants/q6_k.cuh"
#include "quants/q8_0.cuh"
#include "quants/tq1_0.cuh"
#include "quants/tq2_0.cuh"

// A grid is generated only for the units that name its type.
#ifdef USES_IQ1_M
#include "quants/iq1_m.cuh"
#endif
#ifdef USES_IQ1_S
#include "quants/iq1_s.cuh"
#endif
#ifdef USES_IQ2_S
#include "quants/iq2_s.cuh"
#endif
#ifdef USES_IQ2_XS
#include "quants/iq2_xs.cuh"
#endif
#ifdef USES_IQ2_XXS
#include "quants/iq2_xxs.cuh"
#endif
#ifdef USES_IQ3_S
#include "quants/iq3_s.cuh"
#endif
#ifdef USES_IQ3_XXS
#include "quants/iq3_xxs.cuh"
#endif
