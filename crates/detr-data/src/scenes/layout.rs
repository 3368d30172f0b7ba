//! The random geometry of one scene.

use super::Style;
use detr_core::Seed;
use rand::{Rng, RngExt};
use std::ops::Range;

pub const SHAPES: [&str; 3] = ["ellipse", "rectangle", "triangle"];
pub const STUFF: [&str; 3] = ["sky", "grass", "sand"];

/// A shape, or a region of stuff.
#[derive(Clone, Copy)]
pub struct Region {
    pub class: usize,
    /// `[left, top, width, height]`, in pixels.
    pub bbox: [usize; 4],
    pub colour: [u8; 3],
    /// The number of pixels, occluded ones included.
    area: usize,
    visible_area: usize,
}

/// The regions of a square image of `side` pixels.
pub struct Layout {
    pub side: usize,
    /// From back to front.
    pub regions: Vec<Region>,
    /// For each pixel, 1 plus the index of the frontmost region, or 0 for the background.
    pub region_ids: Vec<u8>,
}

impl Layout {
    pub fn new(style: Style, side: usize, with_stuff: bool, seed: Seed) -> Self {
        let mut rng = seed.create_rng();
        let mut layout = Self { side, regions: Vec::new(), region_ids: vec![0; side * side] };
        if with_stuff {
            layout.add_stuff(&mut rng);
        }
        let first_shape_index = layout.regions.len();
        let (shape_count, size_range, min_visibility) = match style {
            Style::Plain => (rng.random_range(1..=5), 0.19f32..0.42, 0.9),
            Style::Small => (rng.random_range(2..=7), 0.05f32..0.18, 1.0),
            Style::Crowded => (rng.random_range(2..=7), 0.125f32..0.6, 0.55),
        };
        for _attempt in 0..4 * shape_count {
            let shapes = &layout.regions[first_shape_index..];
            if shapes.len() == shape_count {
                break;
            }
            let has_neighbour =
                style == Style::Crowded && !shapes.is_empty() && rng.random_bool(0.5);
            let neighbour = has_neighbour.then(|| shapes[rng.random_range(0..shapes.len())]);
            layout.try_add_shape(
                draw_shape(side, size_range.clone(), neighbour, &mut rng),
                min_visibility,
            );
        }
        layout
    }

    /// Adds sky above a sinusoidal horizon, and grass or sand below it.
    fn add_stuff(&mut self, rng: &mut impl Rng) {
        let side = self.side;
        let (mean_height, amplitude, phase) = (
            rng.random_range(0.35..0.65),
            rng.random_range(0.0..0.12),
            rng.random_range(0.0f32..6.3),
        );
        let compute_horizon = |x: usize| {
            ((mean_height + amplitude * (phase + 5.0 * x as f32 / side as f32).sin()) * side as f32)
                as usize
        };
        let horizon: Vec<_> = (0..side).map(compute_horizon).collect();
        for (y, row) in self.region_ids.chunks_mut(side).enumerate() {
            row.iter_mut()
                .zip(&horizon)
                .for_each(|(region_id, &horizon)| *region_id = 1 + u8::from(y >= horizon));
        }
        let (min_y, max_y) =
            horizon.iter().fold((side, 0), |(min_y, max_y), &y| (y.min(min_y), y.max(max_y)));
        let (ground_index, sky_area) = (rng.random_range(1..STUFF.len()), horizon.iter().sum());
        let stuff = [
            (0, [0, 0, side, max_y], sky_area),
            (ground_index, [0, min_y, side, side - min_y], side * side - sky_area),
        ];
        for (stuff_index, bbox, area) in stuff {
            let colour = [[30, 50, 100], [25, 80, 30], [95, 75, 40]][stuff_index]
                .map(|value| value + rng.random_range(0..20));
            self.regions.push(Region {
                class: SHAPES.len() + stuff_index,
                bbox,
                colour,
                area,
                visible_area: area,
            });
        }
    }

    /// Adds `shape` in front, unless the visible fraction of another shape would fall below
    /// `min_visibility`, or that of stuff below 0.3.
    fn try_add_shape(&mut self, mut shape: Region, min_visibility: f32) {
        let rows: Vec<_> = shape.iter_rows(self.side).collect();
        let mut occluded_areas = vec![0; self.regions.len() + 1];
        rows.iter()
            .flat_map(|row| &self.region_ids[row.clone()])
            .for_each(|&region_id| occluded_areas[usize::from(region_id)] += 1);
        let stays_visible = |(region, occluded_area): (&Region, &usize)| {
            let min_fraction = if region.class < SHAPES.len() { min_visibility } else { 0.3 };
            (region.visible_area - occluded_area) as f32 >= min_fraction * region.area as f32
        };
        if self.regions.iter().zip(&occluded_areas[1..]).all(stays_visible) {
            self.regions
                .iter_mut()
                .zip(&occluded_areas[1..])
                .for_each(|(region, occluded_area)| region.visible_area -= occluded_area);
            shape.area = occluded_areas.iter().sum();
            self.regions.push(Region { visible_area: shape.area, ..shape });
            rows.into_iter().for_each(|row| self.region_ids[row].fill(self.regions.len() as u8));
        }
    }
}

/// Draws a shape whose size, as a fraction of `side`, is log-uniform in `size_range`. With a
/// `neighbour`, the shape touches it and has its class and colour.
fn draw_shape(
    side: usize,
    size_range: Range<f32>,
    neighbour: Option<Region>,
    rng: &mut impl Rng,
) -> Region {
    let size = side as f32 * rng.random_range(size_range.start.ln()..size_range.end.ln()).exp();
    let aspect_factor = rng.random_range(0.85f32..1.18);
    let extent = [size * aspect_factor, size / aspect_factor].map(|length| length.round() as usize);
    let direction: [f32; 2] = rng.random_range(0.0..std::f32::consts::TAU).sin_cos().into();
    let distance_factor = rng.random_range(0.65f32..1.0);
    let [left, top] = [0, 1].map(|axis| match neighbour {
        None => rng.random_range(0..=side - extent[axis]),
        Some(Region { bbox, .. }) => {
            let distance = 0.5 * (bbox[axis + 2] + extent[axis]) as f32 * distance_factor;
            let centre =
                bbox[axis] as f32 + 0.5 * bbox[axis + 2] as f32 + direction[axis] * distance;
            ((centre - 0.5 * extent[axis] as f32) as usize).min(side - extent[axis])
        }
    });
    let (class, colour) = neighbour
        .map(|neighbour| (neighbour.class, neighbour.colour))
        .unwrap_or_else(|| (rng.random_range(0..SHAPES.len()), draw_bright_colour(rng)));
    Region { class, bbox: [left, top, extent[0], extent[1]], colour, area: 0, visible_area: 0 }
}

/// Draws a colour that contrasts with the dark backgrounds.
pub fn draw_bright_colour(rng: &mut impl Rng) -> [u8; 3] {
    let mut colour = [(); 3].map(|()| rng.random_range(40..=255));
    colour[rng.random_range(0..3)] = rng.random_range(200..=255);
    colour
}

impl Region {
    /// Returns the range of pixel indices of each row of the shape, in an image of `side` columns.
    fn iter_rows(&self, side: usize) -> impl Iterator<Item = Range<usize>> {
        let [left, top, width, height] = self.bbox;
        (0..height).map(move |row| {
            let relative_y = (row as f32 + 0.5) / height as f32;
            let width_fraction = [
                2.0 * (relative_y * (1.0 - relative_y)).sqrt(),
                1.0,
                (row + 1) as f32 / height as f32,
            ][self.class];
            let margin = ((0.5 * (1.0 - width_fraction) * width as f32).round() as usize)
                .min((width - 1) / 2);
            let start = (top + row) * side + left;
            start + margin..start + width - margin
        })
    }
}
