//! Doing one thing to many items, on several cores where that pays.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// Less work than this, in system calls, is done before a thread would have started.
const WORTH_A_THREAD: usize = 400;
const MOST_THREADS: usize = 8;

/// The results, in the order of the items. `calls` is about how many system calls all of it takes.
pub fn map<T: Sync, R: Send>(items: &[T], calls: usize, work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    if calls < WORTH_A_THREAD || items.len() < 2 {
        return items.iter().map(work).collect();
    }
    let threads = thread::available_parallelism()
        .map_or(1, usize::from)
        .min(MOST_THREADS);
    let batches: Vec<&[T]> = items.chunks(items.len().div_ceil(threads * 32)).collect();
    let next = AtomicUsize::new(0);
    let take_batches = || {
        let mut done = Vec::new();
        loop {
            let number = next.fetch_add(1, Ordering::Relaxed);
            let Some(batch) = batches.get(number) else {
                return done;
            };
            done.push((number, batch.iter().map(&work).collect::<Vec<R>>()));
        }
    };
    let mut done = thread::scope(|scope| {
        // If a thread cannot start, the others do its share.
        let others: Vec<_> = (1..threads)
            .flat_map(|_| thread::Builder::new().spawn_scoped(scope, take_batches))
            .collect();
        let mut done = take_batches();
        for other in others {
            done.extend(
                other
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            );
        }
        done
    });
    done.sort_unstable_by_key(|(number, _)| *number);
    done.into_iter().flat_map(|(_, results)| results).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn results_keep_their_order() {
        let numbers: Vec<usize> = (0..10_001).collect();
        assert_eq!(super::map(&numbers, usize::MAX, |number| *number), numbers);
    }
}
