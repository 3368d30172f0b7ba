//! The global allocator, and glibc's settings under it.
#![expect(unsafe_code, reason = "an allocator handles raw memory, and `mallopt` is a C function")]

use std::alloc::{GlobalAlloc, Layout, System};

const CACHE_LINE_BYTES: usize = 64;
/// Smaller blocks keep the system's alignment.
const MIN_ALIGNED_BYTES: usize = 16 << 10;

/// The system's allocator, with each large block aligned to a cache line. Without it, every
/// vector that a kernel loads spans two lines, which costs a few percent.
///
/// ```
/// use detr_kernels::runtime::Aligned;
///
/// #[global_allocator]
/// static ALLOCATOR: Aligned = Aligned;
///
/// let (mut values, mut other_blocks) = (Vec::new(), Vec::new());
/// for index in 0..1 << 20 {
///     values.push(index);
///     other_blocks.extend((index % 999 == 0).then(|| vec![0u8; index / 9]));
/// }
/// assert!(values.as_ptr().addr().is_multiple_of(64) && values.into_iter().eq(0..1 << 20));
/// ```
#[doc(alias = "AlignedAllocator")]
pub struct Aligned;

impl Aligned {
    /// Returns the layout with one cache line of padding, if the block is large. glibc's own
    /// aligned blocks fragment the heap, so that a freed one cannot serve a request of the same
    /// size.
    fn pad_layout(layout: Layout) -> Option<Layout> {
        let is_large = layout.size() >= MIN_ALIGNED_BYTES && layout.align() <= CACHE_LINE_BYTES;
        Layout::from_size_align(layout.size() + CACHE_LINE_BYTES, 1).ok().filter(|_| is_large)
    }

    /// Returns the distance to the next cache line, from 1 to [`CACHE_LINE_BYTES`].
    fn get_offset(start: *mut u8) -> usize {
        CACHE_LINE_BYTES - start.addr() % CACHE_LINE_BYTES
    }

    /// Advances to the next cache line, and stores the offset in the byte before it.
    ///
    /// # Safety
    ///
    /// `start` is null, or the start of a padded block.
    unsafe fn align_block(start: *mut u8) -> *mut u8 {
        if start.is_null() {
            return start;
        }
        let offset = Self::get_offset(start);
        // SAFETY: the offset is within the padding.
        unsafe {
            start.add(offset - 1).write(offset as u8);
            start.add(offset)
        }
    }
}

// SAFETY: a block is freed with the address and the layout of the system's allocation.
unsafe impl GlobalAlloc for Aligned {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller guarantees a non-zero size, and the block is padded.
        unsafe {
            let Some(padded) = Self::pad_layout(layout) else { return System.alloc(layout) };
            Self::align_block(System.alloc(padded))
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: this reverses what `alloc` did for the same layout.
        unsafe {
            let Some(padded) = Self::pad_layout(layout) else {
                return System.dealloc(block, layout);
            };
            System.dealloc(block.sub(block.sub(1).read().into()), padded);
        }
    }

    /// The system can often grow a block in place, which saves a growing `Vec` its copies.
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller guarantees that `new_size` is valid for the alignment. The contents
        // are inside the padded block at either offset, and move before the new offset is stored.
        unsafe {
            let new_layout = Layout::from_size_align_unchecked(new_size, layout.align());
            let copy_size = new_size.min(layout.size());
            match [layout, new_layout].map(Self::pad_layout) {
                [None, None] => System.realloc(block, layout, new_size),
                [Some(old_padded), Some(new_padded)] => {
                    let old_offset = usize::from(block.sub(1).read());
                    let start =
                        System.realloc(block.sub(old_offset), old_padded, new_padded.size());
                    let new_offset = Self::get_offset(start);
                    if !start.is_null() && new_offset != old_offset {
                        start.add(old_offset).copy_to(start.add(new_offset), copy_size);
                    }
                    Self::align_block(start)
                }
                _ => {
                    let new_block = self.alloc(new_layout);
                    if !new_block.is_null() {
                        block.copy_to_nonoverlapping(new_block, copy_size);
                        self.dealloc(block, layout);
                    }
                    new_block
                }
            }
        }
    }
}

/// Makes glibc retain freed memory. By default it returns every large buffer to the system, and
/// each op then takes a page fault for every 4 KiB of its output.
pub fn retain_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        static ONCE: std::sync::Once = std::sync::Once::new();
        // SAFETY: `mallopt` takes plain integers and locks the allocator while it sets them.
        ONCE.call_once(|| unsafe {
            // Only the main arena can hold buffers of any size.
            libc::mallopt(libc::M_ARENA_MAX, 1);
            libc::mallopt(libc::M_MMAP_MAX, 0);
            libc::mallopt(libc::M_TRIM_THRESHOLD, -1);
            libc::mallopt(libc::M_TOP_PAD, 64 << 20);
        });
    }
}
