//! Visiting a tree level by level, on several cores where it is wide.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// A narrower level is done before a thread would have started.
const WIDE: usize = 48;
const MOST_THREADS: usize = 8;

/// Calls `visit(item, deeper, results)` on each item, and on all that it pushes to `deeper`.
/// The results come in no particular order.
pub fn walk<T: Send + Sync, R: Send>(
    mut level: Vec<T>,
    visit: impl Fn(&T, &mut Vec<T>, &mut Vec<R>) + Sync,
) -> Vec<R> {
    let mut results = Vec::new();
    while !level.is_empty() {
        let next = AtomicUsize::new(0);
        let work = || {
            let (mut deeper, mut results) = (Vec::new(), Vec::new());
            while let Some(item) = level.get(next.fetch_add(1, Ordering::Relaxed)) {
                visit(item, &mut deeper, &mut results);
            }
            (deeper, results)
        };
        let cores = if level.len() < WIDE {
            1
        } else {
            thread::available_parallelism().map_or(1, usize::from)
        };
        let shares: Vec<_> = thread::scope(|scope| {
            // If a thread cannot start, the others do its share.
            let others = (1..cores.min(MOST_THREADS))
                .flat_map(|_| thread::Builder::new().spawn_scoped(scope, work));
            let others: Vec<_> = others.collect();
            let joined = others.into_iter().map(|other| {
                other
                    .join()
                    .unwrap_or_else(|e| std::panic::resume_unwind(e))
            });
            std::iter::once(work()).chain(joined).collect()
        });
        level.clear();
        for (deeper, found) in shares {
            level.extend(deeper);
            results.extend(found);
        }
    }
    results
}
