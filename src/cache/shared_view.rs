//! A [view](View) and the data that goes with it, in one allocation with a count of references.
//!
//! It is like an `Arc` of a slice, with a layout that we control. A peek starts from a pointer to
//! the view, and so does the code that needs the data, so each must be at a known distance from the
//! other.

use std::alloc::{self, Layout};
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering, fence};

use memoffset::offset_of;

use super::view::{View, ViewHeader};
use crate::stubs::plan::CachedCase;

/// The start of the allocation. The view's cases follow it.
#[repr(C)]
struct Start<T> {
    references: AtomicUsize,
    data: T,
    view: ViewHeader,
}

/// One reference to an immutable list of cases, and to the `T` that describes them.
pub struct SharedView<T>(NonNull<Start<T>>);

// SAFETY: as with an `Arc`, any thread that has a reference may read the data or drop it.
unsafe impl<T: Send + Sync> Send for SharedView<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Send + Sync> Sync for SharedView<T> {}

impl<T> SharedView<T> {
    /// The offset of the view in the allocation.
    const VIEW: usize = offset_of!(Start<T>, view);
    /// The offset of the first case in the allocation.
    const CASES: usize = Self::VIEW + View::CASES;

    /// Makes a view whose cases are `markers` followed by `cases`. A view must have at least one.
    pub fn new(data: T, markers: &[CachedCase], cases: &[CachedCase]) -> SharedView<T> {
        let count = markers.len() + cases.len();
        assert!(count > 0, "a peek always reads the first case");
        let layout = Self::layout(count);
        // SAFETY: the layout is not empty.
        let memory = unsafe { alloc::alloc(layout) };
        let Some(start) = NonNull::new(memory.cast::<Start<T>>()) else {
            alloc::handle_alloc_error(layout)
        };
        // SAFETY: the allocation is new, and is sized and aligned for the start and `count` cases.
        unsafe {
            let view = ViewHeader::new(count);
            start.write(Start { references: AtomicUsize::new(1), data, view });
            let first = start.byte_add(Self::CASES).cast::<CachedCase>();
            first.as_ptr().copy_from_nonoverlapping(markers.as_ptr(), markers.len());
            first.add(markers.len()).as_ptr().copy_from_nonoverlapping(cases.as_ptr(), cases.len());
        }
        SharedView(start)
    }

    /// The shared view that `view` points into. Its count of references is left alone.
    ///
    /// # Safety
    /// `view` is from [`view`](Self::view), for the same `T`, and that reference outlives the
    /// result.
    #[inline]
    pub unsafe fn borrow(view: View) -> ManuallyDrop<SharedView<T>> {
        // SAFETY: this undoes the step that `view` made inside the allocation.
        ManuallyDrop::new(SharedView(unsafe { view.0.byte_sub(Self::VIEW) }.cast()))
    }

    #[inline]
    pub fn view(&self) -> View {
        // SAFETY: the view is inside the allocation.
        View(unsafe { self.0.byte_add(Self::VIEW) }.cast())
    }

    #[inline]
    pub fn data(&self) -> &T {
        &self.start().data
    }

    /// All of the view's cases, with the markers.
    #[inline]
    pub fn cases(&self) -> &[CachedCase] {
        // SAFETY: `new` wrote this many cases there, and they never change.
        unsafe {
            let first = self.0.byte_add(Self::CASES).cast();
            NonNull::slice_from_raw_parts(first, self.start().view.count()).as_ref()
        }
    }

    /// The size of the allocation.
    pub fn heap_bytes(&self) -> usize {
        Self::layout(self.cases().len()).size()
    }

    #[inline]
    fn start(&self) -> &Start<T> {
        // SAFETY: this reference keeps the allocation alive.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    fn layout(count: usize) -> Layout {
        let size = size_of::<Start<T>>() + count * size_of::<CachedCase>();
        Layout::from_size_align(size, align_of::<Start<T>>()).expect("a view has few cases")
    }
}

impl<T> Clone for SharedView<T> {
    #[inline]
    fn clone(&self) -> SharedView<T> {
        // The count cannot overflow: each reference is kept in a record, and none is forgotten.
        self.start().references.fetch_add(1, Ordering::Relaxed);
        SharedView(self.0)
    }
}

impl<T> Drop for SharedView<T> {
    fn drop(&mut self) {
        if self.start().references.fetch_sub(1, Ordering::Release) > 1 {
            return;
        }
        // Other threads read the view before they dropped their references. This puts those reads
        // before the freeing.
        fence(Ordering::Acquire);
        let layout = Self::layout(self.cases().len());
        // SAFETY: this was the last reference, and `new` allocated with the same layout.
        unsafe {
            self.0.drop_in_place();
            alloc::dealloc(self.0.as_ptr().cast(), layout);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::stubs::action::Action;

    fn case(key: u64) -> CachedCase {
        CachedCase { key: key.into(), action: Action::constant(10 * key), counter: None }
    }

    /// Data of any size and alignment must leave the cases where a peek looks for them.
    fn check_layout<T: Copy + PartialEq + std::fmt::Debug>(data: T) {
        let cases = [1, 2, 3].map(case);
        let shared = SharedView::new(data, &cases[..1], &cases[1..]);
        assert_eq!(shared.cases(), cases);
        for case in &cases {
            // SAFETY: `shared` outlives the peek.
            assert_eq!(unsafe { shared.view().peek(case.key) }, Some(case));
        }
        // SAFETY: `shared` outlives the borrow.
        assert_eq!(unsafe { SharedView::<T>::borrow(shared.view()) }.data(), &data);
    }

    #[test]
    fn a_peek_and_a_borrow_find_what_was_put_in() {
        check_layout(());
        check_layout([7_u8; 3]);
        check_layout(7_u128);
    }

    #[test]
    fn the_data_is_dropped_with_the_last_reference() {
        let data = Arc::new(());
        let first = SharedView::new(Arc::clone(&data), &[], &[case(1)]);
        let second = first.clone();
        drop(first);
        assert_eq!(Arc::strong_count(&data), 2);
        drop(second);
        assert_eq!(Arc::strong_count(&data), 1);
    }
}
