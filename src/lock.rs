//! A mutex on a futex, which is let go with a plain store. A locked instruction there would stand
//! between each message's arrival and its callback.
//!
//! The standard mutex also checks for a panic twice in each use, and `parking_lot`'s takes the
//! loader's lock the first time that a thread waits.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, compiler_fence};

/// Most holders are done sooner than a thread can go to sleep.
const SPINS: usize = 100;
/// A holder can miss a new sleeper while its own store has yet to be seen. That takes far less than
/// the sleeper's spins, but no CPU promises so.
const MAX_SLEEP: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// Each is 0 or 1.
#[derive(Default)]
struct State {
    is_held: AtomicU32,
    /// The futex. A thread sets it before each sleep and after, since others may sleep on.
    has_sleepers: AtomicU32,
}

#[derive(Default)]
pub struct Lock<T> {
    state: State,
    value: UnsafeCell<T>,
}

// SAFETY: only the thread that has the guard reaches the value.
unsafe impl<T: Send> Sync for Lock<T> {}

pub struct Guard<'a, T>(&'a Lock<T>, PhantomData<&'a mut T>);

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        let state = State { is_held: AtomicU32::new(0), has_sleepers: AtomicU32::new(0) };
        Self { state, value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        if !self.state.take() {
            self.state.wait();
        }
        Guard(self, PhantomData)
    }

    /// # Safety
    ///
    /// Unless it `is_shared`, no other guard exists while this one does.
    #[inline(always)]
    pub unsafe fn lock_if(&self, is_shared: bool) -> Guard<'_, T> {
        if is_shared { self.lock() } else { Guard(self, PhantomData) }
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        if !self.state.take() {
            std::hint::cold_path();
            return None;
        }
        Some(Guard(self, PhantomData))
    }
}

impl State {
    #[inline(always)]
    fn take(&self) -> bool {
        self.is_held.compare_exchange(0, 1, Acquire, Relaxed).is_ok()
    }

    fn take_spinning(&self) -> bool {
        (0..SPINS).any(|_| {
            std::hint::spin_loop();
            self.is_held.load(Relaxed) == 0 && self.take()
        })
    }

    #[cold]
    fn wait(&self) {
        if self.take_spinning() {
            return;
        }
        loop {
            self.has_sleepers.store(1, SeqCst);
            if self.take_spinning() {
                return;
            }
            self.futex(libc::FUTEX_WAIT);
        }
    }

    /// It cannot unwind, so a guard's users need no code for that.
    #[cold]
    #[inline(never)]
    extern "C" fn wake(&self) {
        self.has_sleepers.store(0, Relaxed);
        self.futex(libc::FUTEX_WAKE);
    }

    /// Sleeps while the word is 1, or wakes 1 sleeper.
    fn futex(&self, operation: i32) {
        let (word, operation) = (self.has_sleepers.as_ptr(), operation | libc::FUTEX_PRIVATE_FLAG);
        // SAFETY: the word and the time are live, and the kernel only reads them.
        unsafe { libc::syscall(libc::SYS_futex, word, operation, 1, &MAX_SLEEP) };
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        let state = &self.0.state;
        state.is_held.store(0, Release);
        // Otherwise this thread could lose its CPU with the load done and the store not.
        compiler_fence(SeqCst);
        if state.has_sleepers.load(Relaxed) != 0 {
            state.wake();
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard has the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard has the lock.
        unsafe { &mut *self.0.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use std::{thread, time::Duration};

    use super::*;

    #[test]
    fn threads_take_turns_though_a_holder_gives_up_its_core() {
        let count = Lock::new(0);
        let add = || {
            let mut count = count.lock();
            let before = *count;
            if before % 64 == 0 {
                thread::yield_now();
            }
            *count = before + 1;
        };
        thread::scope(|scope| {
            (0..8).for_each(|_| _ = scope.spawn(|| (0..20_000).for_each(|_| add())))
        });
        let held = count.try_lock().expect("it is free");
        assert_eq!((*held, count.try_lock().is_none()), (160_000, true));
    }

    #[test]
    fn a_sleeper_that_the_holder_misses_still_gets_the_lock() {
        let count = Lock::new(0);
        std::mem::forget(count.lock());
        thread::scope(|scope| {
            scope.spawn(|| *count.lock() += 1);
            while count.state.has_sleepers.load(Relaxed) == 0 {
                thread::yield_now();
            }
            thread::sleep(Duration::from_millis(5));
            count.state.is_held.store(0, Release);
        });
        assert_eq!(*count.lock(), 1);
    }

    #[test]
    fn only_the_first_holder_after_a_sleep_wakes_anyone() {
        let lock = Lock::new(());
        lock.state.has_sleepers.store(1, Relaxed);
        drop(lock.lock());
        assert_eq!(lock.state.has_sleepers.load(Relaxed), 0);
    }
}
