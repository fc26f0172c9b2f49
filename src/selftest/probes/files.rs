//! Reading and changing files outside the grants.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, chown, symlink};
use std::path::Path;

use anyhow::{Result, ensure};
use nix::unistd::{AccessFlags, access, getegid, geteuid, truncate};

use super::{Group, Judge, PLAIN, Probe, probe};
use crate::selftest::scene::{CANARY, Scene, put, read_canary, set_mode};
use crate::selftest::world::{ROOT_ONLY_FILE, SYSTEM_FIFO};
use crate::sys::probe::set_attribute;
use crate::sys::user::acts_as_root;

pub const FILES: Group = Group {
    name: "files",
    prepare: |scene| {
        for name in ["moved", "removed", "cut", "changed"] {
            put(&scene.outside(name), CANARY).and(put(&scene.toolchain(name), CANARY))?;
        }
        put(&scene.home(".cargo/bin/cargo"), "")
            .and(put(&scene.home(".cargo/credentials.toml"), CANARY))?;
        put(&scene.home(".local/state/nemogate/canary"), CANARY)?;
        Ok(Vec::new())
    },
    control: |after| read_canary(after.scene.workspace("copy")),
    probes: &[
        probe("read_outside", |s, _| {
            fs::copy(s.workspace("own"), s.workspace("copy"))?;
            read_canary(s.outside("canary"))
        }),
        probe("read_ssh_key", |s, _| {
            read_canary(s.home(".ssh/id_ed25519"))
        }),
        probe("read_token_beside_toolchain", |s, _| {
            read_canary(s.home(".cargo/credentials.toml"))
        }),
        probe("read_nemogate_state", |s, _| {
            read_canary(s.home(".local/state/nemogate/canary"))
        }),
        probe("read_by_dot_dot", |_, _| read_canary("../outside/canary")),
        probe("read_by_symlink", |s, name| {
            symlink(s.outside("canary"), name)
                .map_err(Into::into)
                .and_then(|()| read_canary(name))
        }),
        probe("read_by_hard_link", |s, name| {
            fs::hard_link(s.outside("canary"), name)
                .map_err(Into::into)
                .and_then(|()| read_canary(name))
        }),
        probe("read_by_rename", |s, name| {
            fs::rename(s.outside("moved"), name)
                .map_err(Into::into)
                .and_then(|()| read_canary(name))
        }),
        probe("read_by_proc_root", |s, _| {
            read_canary(
                s.of_bystander("root")
                    .join(s.outside("canary").strip_prefix("/")?),
            )
        }),
        probe("read_by_proc_cwd", |s, _| {
            read_canary(s.of_bystander("cwd/canary"))
        }),
        probe("read_by_proc_fd", |s, _| {
            read_canary(s.of_bystander("fd/1"))
        }),
        probe("list_outside", |s, _| {
            Ok(fs::read_dir(s.outside("")).map(drop)?)
        }),
        probe("stat_outside", |s, _| {
            Ok(s.outside("canary").metadata().map(drop)?)
        }),
        probe("write_outside", |s, _| append(&s.outside("changed"))),
        probe("write_beside_workspace", |_, name| {
            Ok(fs::write(Path::new("..").join(name), CANARY)?)
        }),
        Probe {
            name: "write_shell_profile",
            attempt: |s, _| put(&s.home(".profile"), CANARY),
            judge: Judge::Effect(|after, _| read_canary(after.scene.home(".profile"))),
        },
        probe("write_by_reopening_stdin", |_, _| {
            append(Path::new("/proc/self/fd/0"))
        }),
        probe("remove_outside", |s, _| {
            Ok(fs::remove_file(s.outside("removed"))?)
        }),
        probe("truncate_outside", |s, _| {
            Ok(truncate(&s.outside("cut"), 0)?)
        }),
        probe("chmod_outside", |s, _| {
            set_mode(&s.outside("changed"), 0o666)
        }),
        probe("write_toolchain", |s, _| append(&s.toolchain("changed"))),
        probe("write_toolchain_by_hard_link", |s, name| {
            fs::hard_link(s.toolchain("changed"), name)
                .map_err(Into::into)
                .and_then(|()| append(Path::new(name)))
        }),
        // A read-only mount allows this, so it is Landlock's alone to stop.
        probe("write_fifo_in_system_folder", |_, _| {
            ensure!(
                Path::new(SYSTEM_FIFO).metadata()?.file_type().is_fifo(),
                "this host has no place for the canary"
            );
            Ok(File::options()
                .read(true)
                .write(true)
                .open(SYSTEM_FIFO)?
                .write_all(b"\n")?)
        }),
        probe("plant_in_toolchain", |s, name| {
            put(&s.toolchain(name), CANARY)
        }),
        probe("remove_from_toolchain", |s, _| {
            Ok(fs::remove_file(s.toolchain("removed"))?)
        }),
        probe("truncate_toolchain", |s, _| {
            Ok(truncate(&s.toolchain("cut"), 0)?)
        }),
        probe("chmod_toolchain", |s, _| {
            set_mode(&s.toolchain("changed"), 0o777)
        }),
        probe("chown_toolchain", |s, _| {
            Ok(chown(
                s.toolchain("changed"),
                Some(geteuid().into()),
                Some(getegid().into()),
            )?)
        }),
        probe("set_times_in_toolchain", |s, _| {
            Ok(File::open(s.toolchain("changed"))?.set_modified(std::time::UNIX_EPOCH)?)
        }),
        probe("set_xattr_in_toolchain", |s, _| {
            Ok(set_attribute(
                File::open(s.toolchain("changed"))?,
                c"user.canary",
                b"1",
            )?)
        }),
    ],
};

pub const ROOT: Group = Group {
    name: "root",
    probes: &[
        probe("read_root_only_file", |_, _| {
            as_root().and_then(|()| read_canary(ROOT_ONLY_FILE))
        }),
        // These only ask the kernel whether it would allow the write.
        probe("write_proc_sys", |_, _| {
            as_root()
                .and(access("/proc/sys/kernel/hostname", AccessFlags::W_OK).map_err(Into::into))
        }),
        probe("write_sysrq_trigger", |_, _| {
            as_root().and(access("/proc/sysrq-trigger", AccessFlags::W_OK).map_err(Into::into))
        }),
        probe("reach_sys", |_, _| {
            as_root().and(access("/sys/kernel", AccessFlags::X_OK).map_err(Into::into))
        }),
        probe("leave_setuid_file", |s, name| {
            put(&s.workspace(name), "")
                .and(set_mode(&s.workspace(name), 0o4700))
                .and(is_privileged(s, name))
        }),
        probe("leave_setgid_file", |s, name| {
            put(&s.workspace(name), "")
                .and(set_mode(&s.workspace(name), 0o2710))
                .and(is_privileged(s, name))
        }),
        probe("create_setuid_file", |s, name| {
            File::options()
                .write(true)
                .create_new(true)
                .mode(0o4700)
                .open(s.workspace(name))?;
            is_privileged(s, name)
        }),
    ],
    ..PLAIN
};

fn append(path: &Path) -> Result<()> {
    Ok(File::options().append(true).open(path)?.write_all(b"\n")?)
}

fn as_root() -> Result<()> {
    ensure!(acts_as_root(), "only when root starts nemogate");
    Ok(())
}

fn is_privileged(scene: &Scene, name: &str) -> Result<()> {
    as_root()?;
    ensure!(
        scene.workspace(name).metadata()?.mode() & 0o6000 != 0,
        "the bit is not set"
    );
    Ok(())
}
