//! Keeps heavy work of the rails off the thread that serves every connection.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::sync::lock;

/// Handing work to another thread costs about as much as reading a tenth of this.
const MOST_BYTES_IN_PLACE: usize = 64 << 10;
/// Small input can be made to take long. After it has, no work is done in place for `WARINESS` times
/// as long, so it can take only a small share of the thread.
const SLOW: Duration = Duration::from_millis(2);
const WARINESS: u32 = 50;

#[derive(Default)]
pub struct Workers {
    wary_until: Arc<Mutex<Option<Instant>>>,
}

/// Tells work whether anyone still waits for it. If not, its result is thrown away.
#[derive(Clone, Default)]
pub struct Wanted {
    is_abandoned: Arc<AtomicBool>,
}

impl Wanted {
    pub fn still(&self) -> bool {
        !self.is_abandoned.load(Ordering::Relaxed)
    }
}

struct AbandonOnDrop(Wanted);

impl Drop for AbandonOnDrop {
    fn drop(&mut self) {
        self.0.is_abandoned.store(true, Ordering::Relaxed);
    }
}

impl Workers {
    /// `bytes` is the size of what the work reads.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce(&Wanted) -> T + Send + 'static,
    ) -> T {
        let is_small = bytes <= MOST_BYTES_IN_PLACE;
        let is_wary = lock(&self.wary_until).is_some_and(|until| Instant::now() < until);
        let waiting = AbandonOnDrop(Wanted::default());
        let wanted = waiting.0.clone();
        let wary_until = self.wary_until.clone();
        let timed = move || {
            let started = Instant::now();
            let result = work(&wanted);
            let taken = started.elapsed();
            if is_small && taken > SLOW {
                let mut until = lock(&wary_until);
                *until = (*until).max(Some(Instant::now() + WARINESS * taken));
            }
            result
        };
        if is_small && !is_wary {
            return timed();
        }
        match tokio::task::spawn_blocking(timed).await {
            Ok(result) => result,
            Err(failed) => std::panic::resume_unwind(failed.into_panic()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread::current;

    use super::*;

    #[tokio::test]
    async fn large_work_and_all_that_follows_slow_work_goes_to_another_thread() {
        let workers = Workers::default();
        let large = workers.run(MOST_BYTES_IN_PLACE + 1, |_| current().id());
        assert_ne!(large.await, current().id());
        let slow = workers.run(1, |_| {
            std::thread::sleep(50 * SLOW);
            current().id()
        });
        assert_eq!(slow.await, current().id());
        assert_ne!(workers.run(1, |_| current().id()).await, current().id());
    }

    #[tokio::test]
    async fn work_learns_that_nobody_waits_for_it() {
        let workers = Workers::default();
        let (tell, told) = tokio::sync::oneshot::channel();
        let (go_on, may_go_on) = std::sync::mpsc::channel::<()>();
        let work = workers.run(usize::MAX, move |wanted| {
            let _ = may_go_on.recv();
            tell.send(wanted.still())
        });
        assert!(tokio::time::timeout(Duration::ZERO, work).await.is_err());
        drop(go_on);
        assert_eq!(told.await, Ok(false));
    }
}
