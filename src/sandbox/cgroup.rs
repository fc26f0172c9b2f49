//! Limits on memory and processes, in a cgroup that the user may write: version 2, or else version 1.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::channel::Descriptor;

const MOUNTED_AT: &str = "/sys/fs/cgroup";
/// What a cgroup beside our own takes over from it, so that moving there lifts no limit.
const INHERITED: [&str; 7] = [
    "memory.max",
    "memory.high",
    "memory.swap.max",
    "pids.max",
    "cpu.max",
    "cpuset.cpus",
    "io.max",
];

/// A run's cgroups, which are removed when this is dropped.
#[derive(Default)]
pub struct Cgroups {
    /// Each with its `cgroup.procs`.
    folders: Vec<(PathBuf, Descriptor)>,
}

impl Cgroups {
    pub fn limit_memory(&mut self, name: &str, bytes: u64) -> Result<()> {
        let folder = self.folder_with("memory", name)?;
        let is_unified = folder.join("memory.max").exists();
        if is_unified {
            lower(&folder.join("memory.max"), bytes)?;
            lower_if_present(&folder.join("memory.swap.max"), 0)
        } else {
            lower(&folder.join("memory.limit_in_bytes"), bytes)?;
            // This one counts memory and swap together.
            lower_if_present(&folder.join("memory.memsw.limit_in_bytes"), bytes)
        }
    }

    pub fn limit_processes(&mut self, name: &str, most: u32) -> Result<()> {
        let with_starter = u64::from(most) + 1;
        lower(
            &self.folder_with("pids", name)?.join("pids.max"),
            with_starter,
        )
    }

    /// The files to write to, to join them.
    pub fn procs_fds(&self) -> Vec<Descriptor> {
        self.folders
            .iter()
            .map(|(_, procs)| procs.clone())
            .collect()
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.folders.iter().map(|(folder, _)| folder.as_path())
    }

    /// Whether the kernel killed a process for want of memory.
    pub fn ran_out_of_memory(&self) -> bool {
        let files = self.paths().flat_map(|folder| {
            ["memory.events", "memory.oom_control"].map(|file| folder.join(file))
        });
        files
            .filter_map(|file| fs::read_to_string(file).ok())
            .any(|events| {
                events.lines().any(|line| {
                    line.strip_prefix("oom_kill ")
                        .is_some_and(|count| count != "0")
                })
            })
    }

    fn folder_with(&mut self, controller: &str, name: &str) -> Result<PathBuf> {
        let is_unified = Path::new(MOUNTED_AT).join("cgroup.controllers").exists();
        let own = own_cgroup(controller, is_unified)?;
        let candidates = match self.paths().next().and_then(Path::parent) {
            // In version 2 a process is in one cgroup only, so all controllers must share it.
            Some(shared) if is_unified => vec![shared.to_owned()],
            _ => parents(own.as_deref(), is_unified),
        };
        for parent in candidates {
            if is_unified && enable_controller(&parent, controller).is_err() {
                continue;
            }
            let folder = parent.join(name);
            if self.paths().any(|made| made == folder) {
                return Ok(folder);
            }
            if fs::create_dir(&folder).is_err() {
                continue;
            }
            let procs = File::options()
                .write(true)
                .open(folder.join("cgroup.procs"))?;
            self.folders.push((folder.clone(), procs.into()));
            if let Some(own) = own.filter(|own| *own != parent) {
                inherit_limits(&own, &folder)?;
            }
            return Ok(folder);
        }
        bail!(
            "no cgroup with the {controller} controller is yours to write; `systemd-run --user --scope nemogate ...` starts it in one"
        )
    }
}

fn lower(limit: &Path, most: u64) -> Result<()> {
    let present = fs::read_to_string(limit)?
        .trim()
        .parse()
        .unwrap_or(u64::MAX);
    Ok(fs::write(limit, most.min(present).to_string())?)
}

fn lower_if_present(limit: &Path, most: u64) -> Result<()> {
    if limit.exists() {
        lower(limit, most)?;
    }
    Ok(())
}

fn inherit_limits(own: &Path, folder: &Path) -> Result<()> {
    for file in INHERITED {
        for line in fs::read_to_string(own.join(file))
            .unwrap_or_default()
            .lines()
            .filter(|line| !line.is_empty())
        {
            fs::write(folder.join(file), line)
                .with_context(|| format!("cannot keep this cgroup's {file}"))?;
        }
    }
    Ok(())
}

fn own_cgroup(controller: &str, is_unified: bool) -> Result<Option<PathBuf>> {
    let listed =
        fs::read_to_string("/proc/self/cgroup").context("cannot tell which cgroup this is")?;
    let wanted = if is_unified { "" } else { controller };
    Ok(listed.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        controllers
            .split(',')
            .any(|listed| listed == wanted)
            .then(|| Path::new(MOUNTED_AT).join(controllers).join(path))
    }))
}

/// Where a new cgroup might go: under our own or, since version 2 lets no cgroup have both
/// processes and limited children, beside it.
fn parents(own: Option<&Path>, is_unified: bool) -> Vec<PathBuf> {
    let candidates = own
        .iter()
        .flat_map(|own| own.ancestors().take(if is_unified { 2 } else { 1 }));
    candidates
        .filter(|folder| {
            folder.starts_with(MOUNTED_AT) && (!is_unified || may_have_children(folder))
        })
        .map(Path::to_owned)
        .collect()
}

/// Only the root cgroup, which has no type, is exempt from that rule.
fn may_have_children(folder: &Path) -> bool {
    !folder.join("cgroup.type").exists()
        || fs::read(folder.join("cgroup.procs")).is_ok_and(|members| members.is_empty())
}

/// Makes a controller available to the children of `parent`.
fn enable_controller(parent: &Path, controller: &str) -> std::io::Result<()> {
    let control = parent.join("cgroup.subtree_control");
    let enabled = fs::read_to_string(&control).unwrap_or_default();
    if enabled.split_whitespace().any(|name| name == controller) {
        return Ok(());
    }
    fs::write(control, format!("+{controller}"))
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        for folder in self.paths() {
            let _ = fs::remove_dir(folder);
        }
    }
}
