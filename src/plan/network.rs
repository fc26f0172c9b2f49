//! The gateway's share of a plan: placeholders, trust in the run's CA, and the files that a rule names.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::host::{Host, search_path};
use super::view::refuse_planted_links;
use super::workspace::Place;
use super::{CA_BUNDLE, Draft, RUN_CA, github, mirrors};
use crate::policy::credential::Credential;
use crate::policy::network::Network;
use crate::resolve::{find_program, resolve};
use crate::sandbox::step::{Action, Content};
use crate::text::{self, OsText};

const SYSTEM_ROOTS: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const JAVA_ROOTS: [&str; 2] = ["/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts"];
/// For programs that bring roots of their own instead of reading the system's.
const BUNDLE_VARIABLES: [&str; 9] = [
    "SSL_CERT_FILE",
    "NIX_SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];
const EXTRA_ROOT_VARIABLES: [&str; 2] = ["NODE_EXTRA_CA_CERTS", "DENO_CERT"];
const WHY: &str = "the gateway";

/// Where the paths in a policy start from, and which folders a sandbox may have written.
pub struct Surroundings<'a> {
    host: &'a Host,
    base: &'a Path,
    project: &'a Path,
    writable: Vec<PathBuf>,
}

impl<'a> Surroundings<'a> {
    pub fn of(host: &'a Host, place: &'a Place, write_grants: &[PathBuf]) -> Self {
        let project = place.unfit.is_none().then(|| place.project.clone());
        Self {
            host,
            base: &place.folder.real,
            project: &place.project,
            writable: project
                .into_iter()
                .chain(write_grants.iter().cloned())
                .collect(),
        }
    }

    /// Gives every file and program that the section names its real path.
    pub fn settle(&self, network: &mut Network) -> Result<()> {
        network.check()?;
        github::name_repository(network, self.project)?;
        if let Some(file) = &mut network.upstream_ca {
            *file = self
                .beyond_reach(file)
                .with_context(|| format!("cannot use {file} as `upstream_ca`"))?
                .into();
        }
        network
            .allow
            .iter_mut()
            .filter_map(|rule| rule.credential.as_mut())
            .try_for_each(|held| self.settle_credential(held))
    }

    pub fn settle_credential(&self, credential: &mut Credential) -> Result<()> {
        let source = credential.to_string();
        self.settle_source(credential)
            .with_context(|| format!("cannot take a credential from {source}"))
    }

    fn settle_source(&self, credential: &mut Credential) -> Result<()> {
        if let Some(file) = &mut credential.file {
            let found = resolve(&self.expand(file)?)?;
            refuse_planted_links(&found, &self.writable)?;
            *file = found.real.into();
        }
        if let Some((program, arguments)) = credential.command.split_first_mut() {
            *program = self
                .program(program)?
                .into_os_string()
                .into_string()
                .ok()
                .context("its path is not UTF-8")?;
            for path in arguments
                .iter()
                .map(Path::new)
                .filter(|path| path.is_absolute() && path.exists())
            {
                self.beyond_reach(path)?;
            }
        }
        Ok(())
    }

    fn expand(&self, path: &Path) -> Result<PathBuf> {
        self.host
            .expand(path, self.base)
            .context("its variable is not set to an absolute path")
    }

    /// The parent runs and trusts nothing that a sandbox could have written.
    fn beyond_reach(&self, path: &Path) -> Result<PathBuf> {
        let path = self.expand(path)?;
        let found = resolve(&path)?;
        if let Some(folder) = self
            .writable
            .iter()
            .find(|folder| found.passes_through(folder))
        {
            bail!(
                "a sandbox can write {}, as it is under {}; move it out",
                text::path(&path),
                text::path(folder)
            );
        }
        ensure!(found.exists, "{} does not exist", text::path(&path));
        Ok(path)
    }

    fn program(&self, name: &str) -> Result<PathBuf> {
        if name.contains('/') {
            return self.beyond_reach(Path::new(name));
        }
        let search = search_path();
        let candidates = std::env::split_paths(&search)
            .filter(|folder| folder.is_absolute())
            .map(|folder| folder.join(name));
        let mut runnable = candidates.filter(|path| find_program(path, self.base, &search).is_ok());
        runnable
            .find_map(|path| self.beyond_reach(&path).ok())
            .context("it is not on the PATH, outside the workspace")
    }
}

/// Comes after every grant, because it hides.
pub fn add(draft: &mut Draft) -> Result<()> {
    add_roots(draft);
    mirrors::add(draft);
    github::add(draft);
    hide_ssh_drop_ins(draft);
    draft
        .policy
        .credentials()
        .try_for_each(|credential| hold(draft, credential))
}

/// Keeps a credential's source out of the sandbox, and puts a placeholder in its variable.
pub fn hold(draft: &mut Draft, credential: &Credential) -> Result<()> {
    if let Some(name) = &credential.env {
        ensure!(
            !draft.policy.process.env.contains_key(name),
            "{name} is a held credential, so the sandbox gets a placeholder: export it where you start nemogate, and do not set it with `env`"
        );
        draft
            .env
            .insert(name.clone(), credential.placeholder().into());
    }
    if let Some(file) = &credential.file {
        draft.view.hide(file, "a held credential");
        draft.view.pin_folders_above(file, "a held credential");
    }
    Ok(())
}

/// ssh gives up on an included file that is not root's or the user's, and inside, root is nobody.
fn hide_ssh_drop_ins(draft: &mut Draft) {
    let folder = Path::new("/etc/ssh/ssh_config.d");
    if folder
        .read_dir()
        .is_ok_and(|mut files| files.next().is_some())
    {
        draft.view.hide(folder, "ssh would refuse their owner");
    }
}

/// The distribution's bundle of roots.
pub fn system_roots() -> Option<PathBuf> {
    SYSTEM_ROOTS
        .iter()
        .find_map(|file| Path::new(file).canonicalize().ok())
}

/// Programs read these once, so they are in place even when no host is allowed yet.
fn add_roots(draft: &mut Draft) {
    let system = system_roots();
    let roots = system.as_ref().map(OsText::from);
    // Writing this store takes a while, and a tunnel does not need it.
    let network = &draft.policy.network;
    if network.upstream_ca.is_some()
        || network.allow.iter().any(|rule| rule.inspects())
        || !draft.policy.inference.routes.is_empty()
    {
        let own =
            std::env::var_os("JAVA_HOME").map(|java| Path::new(&java).join("lib/security/cacerts"));
        for store in JAVA_ROOTS
            .map(PathBuf::from)
            .into_iter()
            .chain(own)
            .filter_map(|store| store.canonicalize().ok())
        {
            if draft.view.shows_host(&store) && !draft.view.is_writable(&store) {
                draft
                    .view
                    .put(store, Action::File(Content::JavaRoots(roots.clone())), WHY);
            }
        }
    }
    let bundle = Action::File(Content::Roots(roots));
    match system.filter(|system| draft.view.shows_host(system)) {
        // In the system's own place too, for programs that heed no variable.
        Some(system) => {
            draft.view.put(
                CA_BUNDLE,
                Action::Link {
                    target: (&system).into(),
                },
                WHY,
            );
            draft.view.put(system, bundle, WHY);
        }
        None => draft.view.put(CA_BUNDLE, bundle, WHY),
    }
    draft
        .view
        .put(RUN_CA, Action::File(Content::Roots(None)), WHY);
    for (variables, file) in [
        (&BUNDLE_VARIABLES[..], CA_BUNDLE),
        (&EXTRA_ROOT_VARIABLES[..], RUN_CA),
    ] {
        draft
            .env
            .extend(variables.iter().map(|name| (name.to_string(), file.into())));
    }
}
