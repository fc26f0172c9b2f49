//! Descriptors as fields of a message.
//!
//! In the JSON, such a field is an index into the descriptors that travel beside the frame. serde
//! passes no context along, so that list is kept for the thread while one message is worked on.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::de::{DeserializeOwned, Error as _};
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::sys;

thread_local! {
    static TO_SEND: RefCell<Option<Vec<Descriptor>>> = const { RefCell::new(None) };
    static UNCLAIMED: RefCell<Vec<Option<OwnedFd>>> = const { RefCell::new(Vec::new()) };
}

/// An open descriptor that can be sent. Clones share it, so keeping one costs no system call.
#[derive(Clone, Debug)]
pub struct Descriptor(Handle);

#[derive(Clone, Debug)]
enum Handle {
    Shared(Arc<OwnedFd>),
    Standard(BorrowedFd<'static>),
}

impl Descriptor {
    /// This process's standard input, output and error.
    pub fn standard_streams() -> [Self; 3] {
        sys::fd::STANDARD.map(|stream| Self(Handle::Standard(stream)))
    }

    /// Duplicates it only if it is shared.
    pub fn into_owned(self) -> io::Result<OwnedFd> {
        match self.0 {
            Handle::Shared(fd) => Arc::try_unwrap(fd).or_else(|shared| shared.try_clone()),
            Handle::Standard(fd) => fd.try_clone_to_owned(),
        }
    }
}

impl From<OwnedFd> for Descriptor {
    fn from(fd: OwnedFd) -> Self {
        Self(Handle::Shared(Arc::new(fd)))
    }
}

impl From<std::fs::File> for Descriptor {
    fn from(file: std::fs::File) -> Self {
        OwnedFd::from(file).into()
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.0 {
            Handle::Shared(fd) => fd.as_fd(),
            Handle::Standard(fd) => *fd,
        }
    }
}

impl Serialize for Descriptor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        TO_SEND.with_borrow_mut(|list| {
            let Some(list) = list else {
                return Err(S::Error::custom("a descriptor can only go over a channel"));
            };
            let index = list.len();
            list.push(self.clone());
            index.serialize(serializer)
        })
    }
}

impl<'de> Deserialize<'de> for Descriptor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let index = usize::deserialize(deserializer)?;
        match UNCLAIMED.with_borrow_mut(|list| list.get_mut(index)?.take()) {
            Some(fd) => Ok(fd.into()),
            None => Err(D::Error::custom("a descriptor is missing")),
        }
    }
}

/// Appends the JSON to `frame`, and gives the descriptors that it refers to.
pub fn serialize_with_descriptors(
    message: &impl Serialize,
    frame: &mut Vec<u8>,
) -> Result<Vec<Descriptor>> {
    TO_SEND.set(Some(Vec::new()));
    let written = serde_json::to_writer(frame, message);
    let descriptors = TO_SEND.take().unwrap_or_default();
    written?;
    Ok(descriptors)
}

pub fn deserialize_with_descriptors<T: DeserializeOwned>(
    json: &[u8],
    descriptors: Vec<OwnedFd>,
) -> Result<T> {
    UNCLAIMED.set(descriptors.into_iter().map(Some).collect());
    let parsed = serde_json::from_slice(json);
    let unclaimed = UNCLAIMED.take();
    let message = parsed.context("a message is of no known kind")?;
    ensure!(
        unclaimed.iter().all(Option::is_none),
        "a message came with a descriptor that is no part of it"
    );
    Ok(message)
}
