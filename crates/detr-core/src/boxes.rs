//! Axis-aligned bounding boxes.

use crate::size::Size;

/// A box in `xyxy` format: its top-left and bottom-right corners.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[doc(alias = "xyxy")]
pub struct Corners {
    /// The left edge.
    pub x0: f32,
    /// The top edge.
    pub y0: f32,
    /// The right edge.
    pub x1: f32,
    /// The bottom edge.
    pub y1: f32,
}

/// A box in `cxcywh` format: its centre and size. DETR predicts these, normalised by the image size.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[doc(alias = "cxcywh")]
pub struct Centered {
    /// The x coordinate of the centre.
    pub cx: f32,
    /// The y coordinate of the centre.
    pub cy: f32,
    /// The width.
    pub w: f32,
    /// The height.
    pub h: f32,
}

impl Corners {
    /// Converts from COCO's format: left, top, width, height.
    pub fn from_xywh([x, y, w, h]: [f32; 4]) -> Self {
        Self { x0: x, y0: y, x1: x + w, y1: y + h }
    }

    /// Converts to COCO's format: left, top, width, height.
    pub fn to_xywh(self) -> [f32; 4] {
        [self.x0, self.y0, self.x1 - self.x0, self.y1 - self.y0]
    }

    /// Returns width times height.
    #[inline]
    pub fn area(&self) -> f32 {
        (self.x1 - self.x0) * (self.y1 - self.y0)
    }

    /// Returns whether both the width and the height are positive.
    pub fn has_area(&self) -> bool {
        self.x1 > self.x0 && self.y1 > self.y0
    }

    /// Returns the box with its x coordinates multiplied by `x` and its y coordinates by `y`.
    pub fn scale(self, x: f32, y: f32) -> Self {
        Self { x0: self.x0 * x, y0: self.y0 * y, x1: self.x1 * x, y1: self.y1 * y }
    }

    /// Returns the box translated right by `x` and down by `y`.
    pub fn translate(self, x: f32, y: f32) -> Self {
        Self { x0: self.x0 + x, y0: self.y0 + y, x1: self.x1 + x, y1: self.y1 + y }
    }

    /// Returns the box clipped to an image of `size`.
    pub fn clip_to_image(self, size: Size) -> Self {
        let [x0, x1] = [self.x0, self.x1].map(|x| x.clamp(0.0, size.width as f32));
        let [y0, y1] = [self.y0, self.y1].map(|y| y.clamp(0.0, size.height as f32));
        Self { x0, y0, x1, y1 }
    }

    /// Returns the intersection over union.
    #[inline]
    pub fn iou(&self, other: &Self) -> f32 {
        let (intersection, union) = self.compute_intersection_and_union(other);
        intersection / union
    }

    /// Returns the fraction of this box that lies inside `other`.
    pub fn intersection_over_area(&self, other: &Self) -> f32 {
        self.compute_intersection_and_union(other).0 / self.area()
    }

    /// Returns the generalised IoU: the IoU minus the fraction of the smallest enclosing box that
    /// neither box covers.
    #[inline]
    pub fn giou(&self, other: &Self) -> f32 {
        let (intersection, union) = self.compute_intersection_and_union(other);
        let enclosing_area = (self.x1.max(other.x1) - self.x0.min(other.x0))
            * (self.y1.max(other.y1) - self.y0.min(other.y0));
        intersection / union - (enclosing_area - union) / enclosing_area
    }

    #[inline]
    fn compute_intersection_and_union(&self, other: &Self) -> (f32, f32) {
        let width = (self.x1.min(other.x1) - self.x0.max(other.x0)).max(0.0);
        let height = (self.y1.min(other.y1) - self.y0.max(other.y0)).max(0.0);
        (width * height, self.area() + other.area() - width * height)
    }
}

impl Centered {
    /// Returns the sum of the four coordinates' absolute differences.
    #[inline]
    pub fn l1_distance(&self, other: &Self) -> f32 {
        (self.cx - other.cx).abs()
            + (self.cy - other.cy).abs()
            + (self.w - other.w).abs()
            + (self.h - other.h).abs()
    }

    /// Converts normalised coordinates to the pixels of an image of `size`.
    pub fn to_pixels(self, size: Size) -> Corners {
        Corners::from(self).scale(size.width as f32, size.height as f32)
    }
}

impl From<Centered> for Corners {
    #[inline]
    fn from(Centered { cx, cy, w, h }: Centered) -> Self {
        Self { x0: cx - 0.5 * w, y0: cy - 0.5 * h, x1: cx + 0.5 * w, y1: cy + 0.5 * h }
    }
}

impl From<Corners> for Centered {
    fn from(Corners { x0, y0, x1, y1 }: Corners) -> Self {
        Self { cx: 0.5 * (x0 + x1), cy: 0.5 * (y0 + y1), w: x1 - x0, h: y1 - y0 }
    }
}

impl From<[f32; 4]> for Centered {
    #[inline]
    fn from([cx, cy, w, h]: [f32; 4]) -> Self {
        Self { cx, cy, w, h }
    }
}

impl From<Centered> for [f32; 4] {
    fn from(Centered { cx, cy, w, h }: Centered) -> Self {
        [cx, cy, w, h]
    }
}
