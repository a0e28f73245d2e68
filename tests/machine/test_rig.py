import codecs
from dataclasses import replace
from pathlib import Path

import pytest

from orlop.errors import RigError
from orlop.machine import GIB, read_rig, rig_text

EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "rigs").glob("*.toml"))
CLEAN = """name = "Büro"
[host]
free_gib = 27.0
cores = 8
bandwidth_gbs = 60.0
[[gpu]]
name = "RTX 4060"
free_gib = 7.25
bandwidth_gbs = 272.0
tflops = 30.0
link_gbs = 13.0
"""
SWITCH = '[[switch]]\nname = "plx"\nlink_gbs = 8\n'


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "rig.toml"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return read_rig(path)

    return read


def test_units_and_defaults(read):
    machine = read(CLEAN)
    assert (machine.host.free_bytes, machine.host.pin_limit_bytes) == (27 * GIB, None)
    assert (machine.gpus[0].free_bytes, machine.gpus[0].overhead_bytes) == (7.25 * GIB, GIB / 2)


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace(".0\n", "\n"),
        CLEAN.replace("cores = 8", "cores = 8.0"),
    ],
    ids=["mark", "crlf", "utf-16", "big-endian", "unmarked", "pasted", "whole", "cores-8.0"],
)
def test_any_editor_gives_the_same_machine(read, data):
    assert read(data) == read(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("link_gbs", "link_gbps", "'link_gbps'; did you mean link_gbs"),
        ("[host]", "[hots]", "did you mean host"),
        ("[[gpu]]", "[gpu]", r"write \[\[gpu\]\]"),
        ('4060"\nfree_gib = 7.25\nbandwidth_gbs = 272.0', '4060 Laptop"\nfree_gib = 7', "GeForce"),
        ("tflops", "tensor_cores = 0\ntflops", "tensor_cores .* true or false"),
        ('name = "RTX 4060"', "", "lacks name"),
        ("7.25", "8192", "free_gib .* is 8192; check the unit"),
        ("13.0", "0", "link_gbs .* is 0"),
        ("13.0", "nan", "link_gbs .* is nan"),
        ("13.0", '"13"', "link_gbs .* without quotes"),
        ("13.0", "true", "link_gbs .* is True"),
        ("cores = 8", "cores = 2.5", "whole number"),
        ("tflops", "arch = 8.9\ntflops", "arch .* is 8.9; .* as 89, .* from 75"),
        ("tflops", "arch = 890\ntflops", "arch .* is 890; .* as 89"),
        ("tflops", "arch = 89.5\ntflops", "arch .* whole number"),
        ("tflops", 'switch = "plx"\ntflops', r"'plx', which names no switch; add a \[\[switch"),
        ("[[gpu]]", '[[switch]]\nname = "plx"\n[[gpu]]', r"switch\]\] 1 lacks link_gbs"),
        ("[[gpu]]", SWITCH + '[[gpu]]\nswitch = "plc"', "did you mean 'plx'"),
        ("[[gpu]]", 2 * SWITCH + "[[gpu]]", "repeats the name"),
        ("cores = 8", "cores 8", "not a TOML rig file.*line 4"),
    ],
)
def test_a_mistake_is_named(read, old, new, said):
    with pytest.raises(RigError, match=said) as caught:
        read(CLEAN.replace(old, new))
    assert "\n" not in str(caught.value)


def named(read, name, more=""):
    card = f'[[gpu]]\nname = "{name}"\nfree_gib = 7\nlink_gbs = 13\n{more}'
    return read(CLEAN.partition("[[gpu]]")[0] + card).gpus[0]


@pytest.mark.parametrize(
    ("name", "arch", "bandwidth_gbs", "tflops"),
    [
        ("RTX 3060", 86, 360, 25.5),
        ("NVIDIA GeForce RTX™ 3060 12 GB", 86, 360, 25.5),
        ("rtx3060-8gb", 86, 240, 25.5),
        ("RTX 2080 Ti", 75, 616, 53.8),
        ("GeForce RTX 4070 Ti Super", 89, 672, 88.2),
        ("RTX 4070 Super Ti", 89, 672, 88.2),
        ("RTX 4060 Ti 16GB", 89, 288, 44.1),
        ("5090", 120, 1792, 209.8),
        ("GTX 1660 SUPER", 75, 336, 5.0),
    ],
)
def test_a_geforce_name_supplies_the_data_sheet(read, name, arch, bandwidth_gbs, tflops):
    gpu = named(read, name)
    assert (gpu.arch, gpu.bandwidth_gbs, round(gpu.tflops, 1)) == (arch, bandwidth_gbs, tflops)
    assert gpu.tensor_cores == ("GTX" not in name)
    machine = replace(read(CLEAN), gpus=(gpu,))
    assert read(rig_text(machine)).gpus[0].tensor_cores == gpu.tensor_cores


def test_a_typed_figure_beats_the_data_sheet_and_another_card_needs_its_own(read):
    assert named(read, "RTX 3060", "bandwidth_gbs = 400").bandwidth_gbs == 400
    for name in ("RTX 3060 Laptop GPU", "RTX 3060 6GB", "RTX A4000", "RTX 4000", "GTX 1080 Ti"):
        with pytest.raises(RigError, match=r"lacks tflops; add it, since .* is not"):
            named(read, name)


@pytest.mark.parametrize(
    ("name", "meant"),
    [("MSI RTX 3060", "RTX 3060"), ("RTX 3060 LHR", "RTX 3060"), ("RTX 3080 12G", "RTX 3080 12GB")],
)
def test_a_name_that_is_nearly_a_cards_is_told_the_card(read, name, meant):
    with pytest.raises(RigError, match=f'such as "{meant}"'):
        named(read, name)


def test_missing_and_binary_files(read, tmp_path):
    with pytest.raises(RigError, match="cannot read"):
        read_rig(tmp_path / "absent.toml")
    with pytest.raises(RigError, match="not UTF-8"):
        read(b"GGUF\xff\xfe\x80")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_a_written_rig_reads_back(read, path):
    machine = replace(read_rig(path), name='a "quoted" \\ näme')
    assert read(rig_text(machine)) == machine


def test_link_and_cpu_share_the_memory(read):
    machine = read(CLEAN)
    assert machine.host_flow_gbs(0) == 13
    assert machine.host_flow_gbs(0, cpu_gbs=30) == 43
    assert machine.host_flow_gbs(0, cpu_gbs=55) == 60
    assert read(CLEAN.replace("[[gpu]]", SWITCH + '[[gpu]]\nswitch = "plx"')).host_flow_gbs(0) == 8


def test_the_graph_gives_routes_and_the_load_on_each_link(read):
    card = CLEAN[CLEAN.index("[[gpu]]") :]
    machine = read(CLEAN + SWITCH + 2 * (card + 'switch = "plx"\n'))
    assert [target for _, target in machine.route("drive", "vram2")] == [
        *("ram", "bus", "switch plx", "vram2")
    ]
    busy_s = machine.busy_s({("ram", f"vram{n}"): 13e9 for n in range(3)} | {("ram", "cpu"): 21e9})
    assert max(busy_s, key=busy_s.get) == ("bus", "switch plx")
    assert (busy_s["ram", "bus"], busy_s["bus", "vram0"]) == pytest.approx((1, 1))
