//! Why this host would not make a sandbox, and the cure. `run` and `doctor` give the same answer.

use std::fs;
use std::path::Path;

use anyhow::anyhow;

use crate::sandbox::landlock::OLDEST_ABI;
use crate::sandbox::stage::{Failure, Stage};
use crate::sys;

pub use super::layers::missing_rights;

/// What is known about the host, apart from the failure itself.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub is_root: bool,
    pub lacks_setfcap: bool,
    pub in_container: bool,
    pub has_seccomp_filter: bool,
    pub is_gvisor: bool,
    pub in_sandbox: bool,
    pub is_wsl: bool,
    pub apparmor_restricts_user_namespaces: bool,
    pub apparmor_profile: Option<String>,
    pub user_namespaces_are_off: bool,
    pub landlock: Option<Result<u32, i32>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barrier {
    Gvisor,
    NoLandlock,
    LandlockDisabled,
    OldLandlock,
    UserNamespacesOff,
    TooManyNamespaces,
    AppArmorUserNamespaces,
    ContainerSeccomp,
    ContainerAppArmor,
    MaskedProc,
    RootWithoutSetfcap,
    InsideSandbox,
    WindowsDrive,
}

impl Facts {
    pub fn observe() -> Self {
        let read = |path: &str| {
            fs::read_to_string(path)
                .unwrap_or_default()
                .trim()
                .to_owned()
        };
        let profile = read("/proc/self/attr/current");
        Self {
            is_root: nix::unistd::geteuid().is_root(),
            lacks_setfcap: matches!(
                caps::has_cap(None, caps::CapSet::Effective, caps::Capability::CAP_SETFCAP),
                Ok(false)
            ),
            in_container: ["/.dockerenv", "/run/.containerenv"]
                .iter()
                .any(|mark| Path::new(mark).exists())
                || std::env::var_os("KUBERNETES_SERVICE_HOST").is_some(),
            has_seccomp_filter: read("/proc/self/status").contains("Seccomp:\t2"),
            // gVisor reports this fixed build date.
            is_gvisor: read("/proc/version").contains("Sun Jan 10 15:06:54 PST 2016"),
            in_sandbox: Path::new(crate::plan::RUN_CA).exists(),
            is_wsl: read("/proc/sys/kernel/osrelease")
                .to_lowercase()
                .contains("microsoft"),
            apparmor_restricts_user_namespaces: read(
                "/proc/sys/kernel/apparmor_restrict_unprivileged_userns",
            ) == "1",
            apparmor_profile: profile.strip_suffix(" (enforce)").map(String::from),
            user_namespaces_are_off: read("/proc/sys/kernel/unprivileged_userns_clone") == "0"
                || read("/proc/sys/user/max_user_namespaces") == "0",
            landlock: Some(sys::fd::landlock_abi().map_err(|errno| errno as i32)),
        }
    }

    pub fn barrier(&self, failure: &Failure) -> Option<Barrier> {
        use Stage::*;
        let is_denied = matches!(
            failure.errno,
            Some(libc::EPERM | libc::EACCES | libc::ENOSYS)
        );
        Some(match (failure.stage, self.landlock) {
            _ if self.is_gvisor => Barrier::Gvisor,
            (Landlock, Some(Err(libc::EOPNOTSUPP))) => Barrier::LandlockDisabled,
            (Landlock, Some(Err(_))) if self.has_seccomp_filter && self.in_container => {
                Barrier::ContainerSeccomp
            }
            (Landlock, Some(Err(_))) => Barrier::NoLandlock,
            (Landlock, Some(Ok(abi))) if abi < OLDEST_ABI => Barrier::OldLandlock,
            (Landlock, _) if self.is_wsl && failure.errno == Some(libc::EACCES) => {
                Barrier::WindowsDrive
            }
            (Namespaces, _) if self.user_namespaces_are_off => Barrier::UserNamespacesOff,
            (Namespaces | Network, _) if failure.errno == Some(libc::ENOSPC) => {
                Barrier::TooManyNamespaces
            }
            _ if !is_denied => return None,
            (Namespaces, _) if self.in_sandbox => Barrier::InsideSandbox,
            (Namespaces, _) if self.has_seccomp_filter => Barrier::ContainerSeccomp,
            (Identity, _) if self.is_root && self.lacks_setfcap => Barrier::RootWithoutSetfcap,
            (Proc, _) => Barrier::MaskedProc,
            (Namespaces | Identity | Network | Mounts | Pivot, _)
                if self.apparmor_profile.is_some() =>
            {
                Barrier::ContainerAppArmor
            }
            (Namespaces | Identity | Network | Mounts, _)
                if self.apparmor_restricts_user_namespaces && !self.is_root =>
            {
                Barrier::AppArmorUserNamespaces
            }
            (Identity | Network | Mounts | Pivot, _) if self.has_seccomp_filter => {
                Barrier::ContainerSeccomp
            }
            _ => return None,
        })
    }
}

impl Barrier {
    /// The cause, and the cure.
    pub fn advice(self) -> (&'static str, &'static str) {
        match self {
            Self::Gvisor => (
                "this is gVisor, which has no Landlock",
                "use the runc or crun runtime, or a virtual machine",
            ),
            Self::NoLandlock => (
                "this kernel has no Landlock",
                "use Linux 5.19 or later, built with CONFIG_SECURITY_LANDLOCK",
            ),
            Self::LandlockDisabled => (
                "Landlock is built in, but was not enabled at boot",
                "add landlock to the kernel's lsm= parameter, and reboot",
            ),
            Self::OldLandlock => (
                "Landlock ABI 1 forbids renames across folders, which compilers need",
                "use Linux 5.19 or later; on Ubuntu 22.04: sudo apt install linux-generic-hwe-22.04",
            ),
            Self::UserNamespacesOff => (
                "user namespaces are switched off on this machine",
                "its administrator can set user.max_user_namespaces above 0, and kernel.unprivileged_userns_clone=1 where that exists",
            ),
            Self::TooManyNamespaces => (
                "the limit on namespaces has been reached",
                "end other sandboxes, or raise the sysctl user.max_user_namespaces or user.max_net_namespaces",
            ),
            Self::AppArmorUserNamespaces => (
                "AppArmor denies capabilities in user namespaces to programs without a profile, as on Ubuntu 24.04",
                "sudo \"$(command -v nemogate)\" doctor --fix    (installs a profile for this one program)",
            ),
            Self::ContainerSeccomp => (
                "a seccomp filter, such as a container's default one, denies a system call that a sandbox needs",
                "start the container with nemogate's profile: --security-opt seccomp=deploy/seccomp.json",
            ),
            Self::ContainerAppArmor => (
                "the AppArmor profile of this container denies mounts",
                "start it with --security-opt apparmor=unconfined",
            ),
            Self::MaskedProc => (
                "parts of /proc are masked, as in a container, so the kernel refuses a fresh one",
                "start it with --security-opt systempaths=unconfined (Docker), unmask=ALL (Podman) or procMount: Unmasked (Kubernetes)",
            ),
            Self::RootWithoutSetfcap => (
                "root needs CAP_SETFCAP to enter a user namespace, and has not got it",
                "run as an ordinary user (--user 1000), or start the container with --cap-add SETFCAP",
            ),
            Self::WindowsDrive => (
                "on WSL2, Landlock denies granted paths on Windows drives such as /mnt/c",
                "move the project into the Linux filesystem, under your home",
            ),
            Self::InsideSandbox => (
                "this is a nemogate sandbox, in which no other can start",
                "run it on the host",
            ),
        }
    }
}

/// Adds the diagnosis to a failure of the sandbox's set-up. Other errors pass unchanged.
pub fn explain(error: anyhow::Error) -> anyhow::Error {
    match error
        .downcast_ref::<Failure>()
        .and_then(|failure| Facts::observe().barrier(failure))
        .map(Barrier::advice)
    {
        Some((cause, cure)) => anyhow!("{error:#}\n  cause: {cause}\n  cure:  {cure}"),
        None => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_barrier_is_told_apart() {
        let plain = Facts {
            landlock: Some(Ok(6)),
            ..Facts::default()
        };
        let ubuntu = Facts {
            apparmor_restricts_user_namespaces: true,
            ..plain.clone()
        };
        let docker = Facts {
            in_container: true,
            has_seccomp_filter: true,
            apparmor_profile: Some("docker-default".into()),
            ..ubuntu.clone()
        };
        let with_landlock = |landlock| Facts {
            landlock: Some(landlock),
            ..plain.clone()
        };
        for (facts, stage, errno, expected) in [
            (
                &ubuntu,
                Stage::Identity,
                libc::EPERM,
                Some(Barrier::AppArmorUserNamespaces),
            ),
            (
                &ubuntu,
                Stage::Mounts,
                libc::EACCES,
                Some(Barrier::AppArmorUserNamespaces),
            ),
            (
                &Facts {
                    is_root: true,
                    ..ubuntu.clone()
                },
                Stage::Mounts,
                libc::EACCES,
                None,
            ),
            (
                &docker,
                Stage::Namespaces,
                libc::EPERM,
                Some(Barrier::ContainerSeccomp),
            ),
            (
                &docker,
                Stage::Mounts,
                libc::EACCES,
                Some(Barrier::ContainerAppArmor),
            ),
            (&docker, Stage::Proc, libc::EPERM, Some(Barrier::MaskedProc)),
            (
                &Facts {
                    is_gvisor: true,
                    ..plain.clone()
                },
                Stage::Mounts,
                libc::ENOSYS,
                Some(Barrier::Gvisor),
            ),
            (
                &Facts {
                    user_namespaces_are_off: true,
                    ..plain.clone()
                },
                Stage::Namespaces,
                libc::ENOSPC,
                Some(Barrier::UserNamespacesOff),
            ),
            (
                &with_landlock(Ok(1)),
                Stage::Landlock,
                0,
                Some(Barrier::OldLandlock),
            ),
            (
                &with_landlock(Err(libc::ENOSYS)),
                Stage::Landlock,
                libc::ENOSYS,
                Some(Barrier::NoLandlock),
            ),
            (
                &with_landlock(Err(libc::EOPNOTSUPP)),
                Stage::Landlock,
                libc::EOPNOTSUPP,
                Some(Barrier::LandlockDisabled),
            ),
            (
                &Facts {
                    is_wsl: true,
                    ..plain.clone()
                },
                Stage::Landlock,
                libc::EACCES,
                Some(Barrier::WindowsDrive),
            ),
            (&plain, Stage::Mounts, libc::ENOENT, None),
        ] {
            assert_eq!(
                facts.barrier(&Failure {
                    stage,
                    errno: Some(errno),
                    detail: String::new()
                }),
                expected,
                "{stage:?}"
            );
        }
    }
}
