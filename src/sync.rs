//! Sharing between threads.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Nothing that is locked with this is ever left half changed, so a poisoned lock is still good.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
