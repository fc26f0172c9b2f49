//! Each kernel step has a name, so that a failure can be diagnosed.

use std::fmt;

use anyhow::Result;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Namespaces,
    Descriptors,
    Identity,
    Network,
    Mounts,
    Proc,
    Pivot,
    Watch,
    Limits,
    Privileges,
    Landlock,
    Seccomp,
    Supervise,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub stage: Stage,
    pub errno: Option<i32>,
    pub detail: String,
}

impl Stage {
    pub fn run<T>(self, step: impl FnOnce() -> Result<T>) -> Result<T> {
        #[cfg(feature = "faults")]
        if faults::FAILING.get() == Some(&self) {
            return Err(Failure::of(self, nix::Error::EPERM.into()).into());
        }
        step().map_err(|error| Failure::of(self, error).into())
    }

    /// Runs a step that is a layer by itself. The tests leave each out in turn.
    pub fn layer<T: Default>(self, step: impl FnOnce() -> Result<T>) -> Result<T> {
        #[cfg(feature = "faults")]
        if faults::OMITTED.get() == Some(&self) {
            return Ok(T::default());
        }
        self.run(step)
    }
}

impl Failure {
    /// The innermost stage is the one that failed.
    pub fn of(stage: Stage, error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| {
            let errno = error.chain().find_map(|cause| {
                cause
                    .downcast_ref::<nix::Error>()
                    .map(|&errno| errno as i32)
                    .or_else(|| cause.downcast_ref::<std::io::Error>()?.raw_os_error())
            });
            Self {
                stage,
                errno,
                detail: format!("{error:#}"),
            }
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let what = match self.stage {
            Stage::Namespaces => "create the namespaces",
            Stage::Descriptors => "close inherited descriptors",
            Stage::Identity => "map your user into the user namespace",
            Stage::Network => "set up the network namespace",
            Stage::Mounts => "build the root",
            Stage::Proc => "mount a private /proc",
            Stage::Pivot => "leave the host's root",
            Stage::Watch => "keep hidden and read-only paths covered",
            Stage::Limits => "apply the limits",
            Stage::Privileges => "drop capabilities",
            Stage::Landlock => "apply Landlock",
            Stage::Seccomp => "install the seccomp filter",
            Stage::Supervise => "look after the sandbox",
        };
        write!(f, "cannot {what}: {}", self.detail)
    }
}

impl std::error::Error for Failure {}

/// Set only by the test program `nemogate_faulty`. No installed build has this feature.
#[cfg(feature = "faults")]
pub mod faults {
    use std::sync::OnceLock;

    pub static FAILING: OnceLock<super::Stage> = OnceLock::new();
    pub static OMITTED: OnceLock<super::Stage> = OnceLock::new();
}
