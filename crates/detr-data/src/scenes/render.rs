//! Rendering a scene.

use super::Style;
use super::layout::{Layout, draw_bright_colour};
use detr_core::Seed;
use image::RgbImage;
use rand::{Rng, RngExt};

/// Renders `layout` over a random background, and adds noise.
pub fn render_scene(layout: &Layout, style: Style, seed: Seed) -> RgbImage {
    let (side, mut rng) = (layout.side, seed.create_rng());
    let mut image = RgbImage::new(side as u32, side as u32);
    let pixels = image.as_chunks_mut::<3>().0;
    pixels.fill([(); 3].map(|()| rng.random_range(10..70)));

    // Clutter: lines with the colour distribution of the shapes, which belong to no object.
    let stroke_count = if style == Style::Crowded { rng.random_range(3..10) } else { 0 };
    for _ in 0..stroke_count {
        let (colour, [x, y]) =
            (draw_bright_colour(&mut rng), [(); 2].map(|()| rng.random_range(0.0..side as f32)));
        let (step_y, step_x) = rng.random_range(0.0..std::f32::consts::TAU).sin_cos();
        for step in 0..rng.random_range(2..side / 2) {
            let [x, y] = [x + step_x * step as f32, y + step_y * step as f32]
                .map(|coordinate| (coordinate as usize).min(side - 1));
            pixels[y * side + x] = colour;
        }
    }

    for (pixel, &region_id) in
        pixels.iter_mut().zip(&layout.region_ids).filter(|&(_, &region_id)| region_id > 0)
    {
        *pixel = layout.regions[usize::from(region_id) - 1].colour;
    }
    let mut noise = vec![0; image.len()];
    rng.fill_bytes(&mut noise);
    image
        .iter_mut()
        .zip(noise)
        .for_each(|(value, noise)| *value = value.saturating_sub(8).saturating_add(noise >> 4));
    image
}
