//! `doctor --fix`: lets this one program use user namespaces where AppArmor restricts them.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::diagnosis::Facts;
use crate::state::key_for;

/// Installs and loads the profile, and says what was done. No system-wide setting changes.
pub fn fix() -> Result<String> {
    let facts = Facts::observe();
    if !facts.apparmor_restricts_user_namespaces {
        return Ok(
            "apparmor   nothing to do: AppArmor does not restrict user namespaces here".into(),
        );
    }
    let program = std::env::current_exe()?;
    ensure!(
        facts.is_root,
        "installing an AppArmor profile needs root: sudo {} doctor --fix",
        crate::text::shell_word(&program)
    );
    let name = key_for(&program);
    let file = format!("/etc/apparmor.d/{name}");
    std::fs::write(&file, profile(&name, &program)?)
        .with_context(|| format!("cannot write {file}"))?;
    std::fs::set_permissions(&file, std::fs::Permissions::from_mode(0o644))?;
    let loaded = Command::new("/usr/sbin/apparmor_parser")
        .args(["--replace", &file])
        .status();
    if !loaded.as_ref().is_ok_and(|status| status.success()) {
        // A profile that does not load would fail AppArmor's own start at the next boot.
        std::fs::remove_file(&file)?;
        loaded.context("cannot run apparmor_parser")?;
        anyhow::bail!("apparmor_parser refused the profile, so it was removed");
    }
    Ok(format!(
        "fix        installed {file}; to undo it: apparmor_parser --remove {file} && rm {file}"
    ))
}

fn profile(name: &str, program: &Path) -> Result<String> {
    // AppArmor reads the path as a pattern, which must match this program alone.
    let literal = program
        .to_str()
        .filter(|path| !path.contains(|c: char| c.is_control() || "*?[]{}^\"\\@".contains(c)));
    let path = literal.context(
        "AppArmor would read this program's path as a pattern; move it to /usr/local/bin",
    )?;
    Ok(format!(
        "abi <abi/4.0>,\n\nprofile {name} \"{path}\" flags=(unconfined) {{\n  userns,\n}}\n"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_profile_names_one_program_and_adds_one_right() {
        let text = profile("nemogate-1", Path::new("/opt/my tools/nemogate")).unwrap();
        assert!(
            text.contains(
                "profile nemogate-1 \"/opt/my tools/nemogate\" flags=(unconfined) {\n  userns,\n}"
            ),
            "{text}"
        );
        assert!(profile("nemogate-1", Path::new("/home/*/nemogate")).is_err());
    }
}
