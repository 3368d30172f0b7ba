//! How a batch of feature maps is split into tiles of 4x4 outputs.

use detr_core::Size;
use std::ops::Range;

/// The feature maps of one convolution. With a dilation, `dilation²` tiles interleave in each
/// square of side `4 * dilation`. A *band* is one row of these squares, and so is contiguous in
/// memory.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub batch_size: usize,
    pub size: Size,
    pub dilation: usize,
}

/// The top left output of a tile.
#[derive(Clone, Copy)]
pub struct Tile {
    image: usize,
    y: usize,
    x: usize,
}

impl Tiling {
    pub fn count_locations(self) -> usize {
        self.batch_size * self.size.area()
    }

    pub fn count_bands(self) -> usize {
        self.batch_size * self.size.height.div_ceil(4 * self.dilation)
    }

    /// Returns the index of the first location of `band` in the whole batch.
    pub fn get_first_location(self, band: usize) -> usize {
        let (image, y) = self.locate_band(band);
        (image * self.size.height + y) * self.size.width
    }

    /// Returns the image and the first row of `band`.
    fn locate_band(self, band: usize) -> (usize, usize) {
        let bands_per_image = self.count_bands() / self.batch_size;
        (band / bands_per_image, band % bands_per_image * 4 * self.dilation)
    }

    pub fn list_tiles(self, bands: Range<usize>) -> Vec<Tile> {
        let (Self { size, dilation, .. }, mut tiles) = (self, Vec::new());
        for (image, top) in bands.map(|band| self.locate_band(band)) {
            for y in top..size.height.min(top + dilation) {
                let squares = (0..size.width).step_by(4 * dilation);
                let columns = squares.flat_map(|left| left..size.width.min(left + dilation));
                tiles.extend(columns.map(|x| Tile { image, y, x }));
            }
        }
        tiles
    }

    /// Returns the index in the batch of the location at an offset, in dilated steps, from the
    /// tile's first output, or `None` if that is outside the feature map.
    #[inline(always)]
    pub fn find_location(self, tile: Tile, y_offset: isize, x_offset: isize) -> Option<usize> {
        let (step, Size { width, height }) = (self.dilation as isize, self.size);
        let y = tile.y.wrapping_add_signed(y_offset * step);
        let x = tile.x.wrapping_add_signed(x_offset * step);
        (y < height && x < width).then(|| (tile.image * height + y) * width + x)
    }
}
