//! Binary masks, their run-length encoding, and panoptic segment maps.

use crate::boxes::Corners;
use crate::size::Size;

/// The binary mask of one object.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mask {
    /// The size of the image.
    pub size: Size,
    /// `[height, width]`, row-major: 1 for foreground, 0 for background.
    pub pixels: Vec<u8>,
}

impl Mask {
    /// Builds the mask by evaluating `is_foreground(x, y)` at every pixel.
    pub fn from_fn(size: Size, is_foreground: impl Fn(usize, usize) -> bool) -> Self {
        let mut pixels = Vec::with_capacity(size.area());
        for y in 0..size.height {
            pixels.extend((0..size.width).map(|x| u8::from(is_foreground(x, y))));
        }
        Self { size, pixels }
    }

    /// Returns whether the pixel is foreground.
    #[inline]
    pub fn is_foreground(&self, x: usize, y: usize) -> bool {
        self.pixels[y * self.size.width + x] != 0
    }
}

/// A mask in COCO's run-length encoding, which stays small at any image size.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Rle {
    /// The size of the image.
    pub size: Size,
    /// Alternating background and foreground run lengths, column-major, starting with background.
    pub runs: Vec<u32>,
}

impl Rle {
    /// Encodes column-major `(is_foreground, pixel_count)` spans, merging adjacent ones of equal value.
    pub fn from_spans(size: Size, spans: impl IntoIterator<Item = (bool, usize)>) -> Self {
        let (mut runs, mut run_value, mut length) = (Vec::new(), false, 0);
        for (value, pixel_count) in spans {
            if value != run_value && pixel_count > 0 {
                runs.push(std::mem::take(&mut length));
                run_value = value;
            }
            length += pixel_count as u32;
        }
        runs.push(length);
        Self { size, runs }
    }

    /// Builds the mask by evaluating `is_foreground(x, y)` at every pixel.
    pub fn from_fn(size: Size, is_foreground: impl Fn(usize, usize) -> bool) -> Self {
        let is_foreground = &is_foreground;
        let sample_column = |x| (0..size.height).map(move |y| (is_foreground(x, y), 1));
        Self::from_spans(size, (0..size.width).flat_map(sample_column))
    }

    /// Returns the number of foreground pixels.
    pub fn area(&self) -> usize {
        self.runs.iter().skip(1).step_by(2).map(|&run| run as usize).sum()
    }

    /// Calls `visit(x, y)` for every foreground pixel.
    pub fn for_each_pixel(&self, mut visit: impl FnMut(usize, usize)) {
        let (mut start, height) = (0, self.size.height.max(1));
        for (index, &run) in self.runs.iter().enumerate() {
            let end = (start + run as usize).min(self.size.area());
            if index % 2 == 1 {
                let (mut x, mut y) = (start / height, start % height);
                for _ in start..end {
                    visit(x, y);
                    (x, y) = if y + 1 == height { (x + 1, 0) } else { (x, y + 1) };
                }
            }
            start = end;
        }
    }

    /// Returns the bounding box of the foreground, or a box of zeros if the mask is empty.
    pub fn compute_bounding_box(&self) -> Corners {
        let mut bounds: Option<[usize; 4]> = None;
        self.for_each_pixel(|x, y| {
            let [x0, y0, x1, y1] = bounds.unwrap_or([x, y, x, y]);
            bounds = Some([x0.min(x), y0.min(y), x1.max(x + 1), y1.max(y + 1)]);
        });
        let [x0, y0, x1, y1] = bounds.unwrap_or_default().map(|edge| edge as f32);
        Corners { x0, y0, x1, y1 }
    }

    /// Decodes the runs into a binary mask.
    pub fn to_mask(&self) -> Mask {
        let mut pixels = vec![0; self.size.area()];
        self.for_each_pixel(|x, y| pixels[y * self.size.width + x] = 1);
        Mask { size: self.size, pixels }
    }
}

/// One region of a [`SegmentMap`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Its value in the map, from 1.
    pub id: u32,
    /// Its class index.
    pub class: usize,
    /// COCO's `iscrowd`: evaluation ignores the segment. It is false in a prediction.
    pub is_crowd: bool,
}

/// A panoptic segmentation: at most one segment for each pixel.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SegmentMap {
    /// The size of the image.
    pub size: Size,
    /// Each pixel's segment id, row-major; 0 is void.
    pub ids: Vec<u32>,
    /// The segments that occur in `ids`.
    pub segments: Vec<Segment>,
}

impl SegmentMap {
    /// Returns the run-length encoded mask of the segment `id`.
    pub fn encode_segment(&self, id: u32) -> Rle {
        Rle::from_fn(self.size, |x, y| self.ids[y * self.size.width + x] == id)
    }
}
