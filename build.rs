//! Seals `blueprints/default` and `profiles` into the built-in blueprint, digest included.

use std::path::Path;
use std::{env, fs, io};

use sha2::{Digest, Sha256};

#[path = "src/blueprint/render.rs"]
mod render;

fn main() -> io::Result<()> {
    // The unwinder is all that libgcc_s would be loaded for, at every launch.
    if env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|libc| libc == "gnu") {
        println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    }
    let root = env::current_dir()?;
    let mut files = Vec::new();
    for (folder, prefix) in [("blueprints/default", ""), ("profiles", "profiles/")] {
        println!("cargo::rerun-if-changed={folder}");
        collect(&root.join(folder), prefix, &mut files)?;
    }
    files.sort();
    let hex = |bytes: &[u8]| Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let hashes = files.iter().map(|(name, path)| Ok((name.as_str(), hex(&fs::read(path)?))));
    let version = env!("CARGO_PKG_VERSION");
    let manifest =
        render::manifest("default", version, &format!(">={version}"), hashes.collect::<io::Result<Vec<_>>>()?);
    let entries: String = files.iter().map(|(name, path)| format!("({name:?}, include_bytes!({path:?})),")).collect();
    let source = format!(
        "pub const MANIFEST: &str = {manifest:?};\npub const DIGEST: &str = {:?};\npub const FILES: &[(&str, &[u8])] = &[{entries}];\n",
        hex(manifest.as_bytes())
    );
    fs::write(Path::new(&env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("built_in.rs"), source)
}

fn collect(folder: &Path, prefix: &str, files: &mut Vec<(String, String)>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = format!("{prefix}{}", entry.file_name().display());
        if entry.file_type()?.is_dir() {
            collect(&entry.path(), &format!("{name}/"), files)?;
        } else {
            files.push((name, entry.path().display().to_string()));
        }
    }
    Ok(())
}
