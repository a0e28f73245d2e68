//! Embeds every file under `cuda/`, so that the library carries its own kernel sources.

use std::path::{MAIN_SEPARATOR, Path};
use std::{env, fs, io};

fn collect(root: &Path, folder: &Path, entries: &mut Vec<String>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            collect(root, &path, entries)?;
        } else if let Ok(name) = path.strip_prefix(root) {
            // Kernels include each other by names with forward slashes, on Windows too.
            let name = name.to_string_lossy().replace(MAIN_SEPARATOR, "/");
            entries.push(format!("({name:?}, include_str!({path:?}))"));
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=cuda");
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("cuda");
    let mut entries = Vec::new();
    collect(&root, &root, &mut entries)?;
    entries.sort();
    let out = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    fs::write(Path::new(&out).join("sources.rs"), format!("&[{}]", entries.join(",")))
}
