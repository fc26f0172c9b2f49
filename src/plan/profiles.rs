//! Finds a run's profiles, merges them, and refuses one that an agent may have written.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::Request;
use super::host::Host;
use super::workspace::Place;
use crate::blueprint::Verified;
use crate::digest::Digest;
use crate::policy::actions::Action;
use crate::policy::{self, Merge, Profile};
use crate::resolve::{Resolved, resolve};
use crate::state::{State, files};
use crate::text::{self, OsText};

/// Every run starts from this profile, so that an add-on works by itself.
pub const BASE: &str = "strict";
const LARGEST_FILE: u64 = 1 << 20;
const MOST_PROFILES: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    /// A name, or the path of a file.
    pub name: OsText,
    pub digest: Digest,
}

pub struct Loaded {
    pub policy: Profile,
    pub sources: Vec<Source>,
    /// The real paths of the policy's write grants.
    pub writable: Vec<PathBuf>,
}

/// A profile or plan that the operator gave by path.
#[derive(Debug, Clone)]
pub struct OperatorFile {
    pub path: Resolved,
    pub bytes: Vec<u8>,
}

/// The error for a file that needs the operator's trust and does not have it.
#[derive(Debug)]
pub struct Untrusted(pub OperatorFile);

impl fmt::Display for Untrusted {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{} is not trusted: it is where a sandbox can write, so an agent may have written it\n  \
             read it, then trust it:  nemogate profile trust {}\n  or for this run:         --digest {}",
            text::path(&self.0.path.real),
            text::shell_word(&self.0.path.real),
            self.0.digest()
        )
    }
}

impl std::error::Error for Untrusted {}

impl OperatorFile {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> {
            // Opening a planted FIFO must not hang. A pipe from the shell has a writer already.
            let file = File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(path)?;
            nix::fcntl::fcntl(
                &file,
                nix::fcntl::FcntlArg::F_SETFL(nix::fcntl::OFlag::empty()),
            )?;
            Ok(Self {
                path: resolve(path)?,
                bytes: files::read_limited(file, LARGEST_FILE)?,
            })
        };
        read().with_context(|| format!("cannot read {}", text::path(path)))
    }

    pub fn digest(&self) -> Digest {
        Digest::of(&self.bytes)
    }

    /// A file under any of `writable` counts only if its content is trusted or pinned.
    pub fn require_trust(
        self,
        state: &State,
        writable: &[PathBuf],
        pinned: &[Digest],
    ) -> Result<()> {
        let exposed = writable
            .iter()
            .any(|folder| self.path.passes_through(folder))
            || state.has_needed_trust(&self.path.real);
        let is_configuration =
            self.path.links.is_empty() && self.path.real.starts_with(&state.config);
        if exposed
            && !is_configuration
            && !pinned.contains(&self.digest())
            && !state.is_trusted(self.digest())
        {
            bail!(Untrusted(self));
        }
        Ok(())
    }
}

struct Loader<'a> {
    state: &'a State,
    host: &'a Host,
    blueprint: &'a Verified,
    policy: Profile,
    sources: Vec<Source>,
    files: Vec<OperatorFile>,
    /// The chain of `extends` being followed.
    open: Vec<OsText>,
}

pub fn merge(
    state: &State,
    host: &Host,
    blueprint: &Verified,
    request: &Request,
    place: &Place,
) -> Result<(Profile, Vec<Source>, Vec<OperatorFile>)> {
    let mut loader = Loader::from_base(state, host, blueprint)?;
    let repository_default = state.repository_profile(&place.project);
    if repository_default.exists() {
        loader.add(&repository_default, Some(&state.config))?;
    }
    for choice in &request.profiles {
        loader.add(choice, Some(&request.cwd))?;
    }
    let Loader {
        mut policy,
        sources,
        files,
        ..
    } = loader;
    policy.merge(request.flags.clone());
    policy.extends.clear();
    Ok((policy, sources, files))
}

/// What an action's sandbox starts from: not the repository's default, and not the run's profiles.
pub fn of_action(
    state: &State,
    host: &Host,
    blueprint: &Verified,
    action: &Action,
) -> Result<(Profile, Vec<Source>, Vec<OperatorFile>)> {
    let mut loader = Loader::from_base(state, host, blueprint)?;
    if let Some(choice) = &action.profile {
        loader
            .add(choice, Some(&state.config))
            .with_context(|| format!("in the action {:?}", action.name))?;
    }
    Ok((loader.policy, loader.sources, loader.files))
}

pub fn load(
    state: &State,
    host: &Host,
    blueprint: &Verified,
    request: &Request,
    place: &Place,
) -> Result<Loaded> {
    let (policy, sources, mut files) = merge(state, host, blueprint, request, place)?;
    policy::actions::check(&policy.actions)?;
    for action in policy
        .actions
        .iter()
        .filter(|action| action.profile.is_some())
    {
        files.extend(of_action(state, host, blueprint, action)?.2);
    }
    let writable = write_grants(&policy, host, &place.folder.real);
    let exposed: Vec<PathBuf> = place
        .unfit
        .is_none()
        .then(|| place.project.clone())
        .into_iter()
        .chain(writable.clone())
        .collect();
    for digest in &request.digests {
        let known = *digest == blueprint.identity().digest
            || sources.iter().any(|source| source.digest == *digest)
            || files.iter().any(|file| file.digest() == *digest);
        ensure!(
            known,
            "the digest {digest} is not that of the blueprint ({}) or of any profile",
            blueprint.identity()
        );
    }
    for file in files {
        file.require_trust(state, &exposed, &request.digests)?;
    }
    Ok(Loaded {
        policy,
        sources,
        writable,
    })
}

pub fn write_grants(policy: &Profile, host: &Host, base: &Path) -> Vec<PathBuf> {
    policy
        .filesystem
        .write
        .iter()
        .filter_map(|path| Some(resolve(&host.expand(path, base)?).ok()?.real))
        .collect()
}

impl<'a> Loader<'a> {
    fn from_base(state: &'a State, host: &'a Host, blueprint: &'a Verified) -> Result<Self> {
        let mut loader = Self {
            state,
            host,
            blueprint,
            policy: Profile::default(),
            sources: Vec::new(),
            files: Vec::new(),
            open: Vec::new(),
        };
        loader.add(Path::new(BASE), None)?;
        Ok(loader)
    }

    /// `base` is what a file's path is relative to. A blueprint has none: it may extend only its own.
    fn add(&mut self, choice: &Path, base: Option<&Path>) -> Result<()> {
        let (name, bytes, folder) = self.find(choice, base)?;
        ensure!(!self.open.contains(&name), "profile {name} extends itself");
        if self.sources.iter().any(|source| source.name == name) {
            return Ok(());
        }
        ensure!(
            self.sources.len() + self.open.len() < MOST_PROFILES,
            "a run may have at most {MOST_PROFILES} profiles"
        );
        let mut profile: Profile = policy::from_toml(&name.to_string(), &bytes)?;
        for own in profile
            .actions
            .iter_mut()
            .filter_map(|action| action.profile.as_mut())
            .filter(|own| is_path(own))
        {
            let folder = folder
                .as_deref()
                .with_context(|| format!("a blueprint's action cannot use the file {own}"))?;
            *own = self
                .host
                .expand(own, folder)
                .with_context(|| format!("the variable in {own} is not set"))?
                .into();
        }
        self.open.push(name.clone());
        for parent in &profile.extends {
            self.add(Path::new(parent), folder.as_deref())
                .with_context(|| format!("in the `extends` of {name}"))?;
        }
        self.open.pop();
        // It describes one profile, and not those that extend it.
        self.policy.description = None;
        self.policy.merge(profile);
        self.sources.push(Source {
            name,
            digest: Digest::of(bytes),
        });
        Ok(())
    }

    fn find(
        &mut self,
        choice: &Path,
        base: Option<&Path>,
    ) -> Result<(OsText, Vec<u8>, Option<PathBuf>)> {
        let text = choice.to_string_lossy();
        let path = if is_path(choice) {
            let base = base.with_context(|| {
                format!("a blueprint's profile cannot extend the file {text:?}")
            })?;
            self.host
                .expand(choice, base)
                .with_context(|| format!("the variable in {text:?} is not set"))?
        } else if let Some(bytes) = self.blueprint.file(&format!("profiles/{text}.toml")) {
            return Ok((choice.into(), bytes.to_vec(), None));
        } else {
            let own = self.state.config.join(format!("profiles/{text}.toml"));
            let known = || {
                names(self.state, self.blueprint)
                    .unwrap_or_default()
                    .join(", ")
            };
            (base.is_some() && own.exists()).then(|| own.clone()).with_context(|| {
                format!(
                    "no profile is named {text:?}; there is {}\n  add your own as {}, or give a file as ./{text}",
                    known(),
                    crate::text::path(&own)
                )
            })?
        };
        let file = OperatorFile::read(&path)?;
        let found = (
            file.path.real.clone().into(),
            file.bytes.clone(),
            file.path.real.parent().map(Path::to_owned),
        );
        self.files.push(file);
        Ok(found)
    }
}

fn is_path(choice: &Path) -> bool {
    let text = choice.to_string_lossy();
    text.contains('/') || text.to_lowercase().ends_with(".toml")
}

/// The blueprint's profiles, and then the user's own.
pub fn names(state: &State, blueprint: &Verified) -> Result<Vec<String>> {
    let mut own = files::names_in(&state.config.join("profiles"))?;
    own.sort();
    let all = blueprint
        .files_under("profiles/")
        .map(|(file, _)| file)
        .chain(own.iter().map(String::as_str));
    Ok(all
        .filter_map(|file| file.strip_suffix(".toml"))
        .map(String::from)
        .collect())
}
