//! Thin safe wrappers around system calls. This is the only module with `unsafe`.
#![allow(unsafe_code)]

pub mod folder;
