//! Seals `blueprints/default` and `profiles` into the built-in blueprint, digest included, and
//! tells the linker how to make a launch quick.

use std::path::{Path, PathBuf};
use std::process::Command;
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
    if env::var("PROFILE").is_ok_and(|profile| profile == "release") {
        order_functions(&root.join("launch-order.ld"))?;
    }
    seal_blueprint(&root)
}

/// Scattered over the program, the code of a launch takes a tenth longer, all of it in page faults.
fn order_functions(script: &Path) -> io::Result<()> {
    println!("cargo::rerun-if-changed={}", script.display());
    // Neither mold nor gold reads such a script, so it is tried on an empty program first.
    let (argument, program) = (format!("-T{}", script.display()), output("empty.rs"));
    fs::write(&program, "fn main() {}")?;
    let setting = |name| env::var(name).unwrap_or_default();
    let linked = Command::new(setting("RUSTC"))
        .args([
            &format!("--target={}", setting("TARGET")),
            &format!("-Clink-arg={argument}"),
            "-o",
        ])
        .args([output("empty"), program])
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .args(setting("CARGO_ENCODED_RUSTFLAGS").split_terminator('\x1f'))
        .output()?;
    match linked.status.success() {
        true => println!("cargo::rustc-link-arg-bins={argument}"),
        false => println!(
            "cargo::warning=this linker cannot order functions, so launches will be a little slower"
        ),
    }
    Ok(())
}

fn seal_blueprint(root: &Path) -> io::Result<()> {
    let mut files = Vec::new();
    for (folder, prefix) in [("blueprints/default", ""), ("profiles", "profiles/")] {
        println!("cargo::rerun-if-changed={folder}");
        collect(&root.join(folder), prefix, &mut files)?;
    }
    files.sort();
    let hex = |bytes: &[u8]| {
        Sha256::digest(bytes)
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect::<String>()
    };
    let hashes = files
        .iter()
        .map(|(name, path)| Ok((name.as_str(), hex(&fs::read(path)?))));
    let version = env!("CARGO_PKG_VERSION");
    let manifest = render::manifest(
        "default",
        version,
        &format!(">={version}"),
        hashes.collect::<io::Result<Vec<_>>>()?,
    );
    let entries: String = files
        .iter()
        .map(|(name, path)| format!("({name:?}, include_bytes!({path:?})),"))
        .collect();
    let source = format!(
        "pub const MANIFEST: &str = {manifest:?};\npub const DIGEST: &str = {:?};\npub const FILES: &[(&str, &[u8])] = &[{entries}];\n",
        hex(manifest.as_bytes())
    );
    fs::write(output("built_in.rs"), source)
}

fn output(name: &str) -> PathBuf {
    Path::new(&env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join(name)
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
