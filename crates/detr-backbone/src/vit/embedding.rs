//! From an image to the token sequences of its windows, and from those to a feature map.

use super::positions::interpolate_positions;
use super::{INITIALISER, VitConfig};
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_core::Size;
use detr_nn::ops::{self, Epilogue};
use detr_nn::{init, runtime};

pub struct Embedding {
    /// `[width, patch_size, patch_size, 3]`.
    patch_weight: Tensor,
    patch_bias: Tensor,
    /// `[1, 1 + positions², width]`: the position embedding of the class token, and then those of the patches.
    positions: Tensor,
    /// `[1, 1, width]`.
    class_token: Tensor,
    /// `[1, registers, width]`.
    registers: Option<Tensor>,
    config: VitConfig,
}

/// How the patches of a batch are arranged in windows.
pub struct WindowLayout {
    /// The patches that cover the padded images.
    grid: Size,
    /// The patches of one window. The windows may extend beyond `grid`.
    window: Size,
    windows_per_side: usize,
    /// The class token and the registers, which precede each window's patches.
    prefix_length: usize,
}

impl Embedding {
    pub fn new(config: &VitConfig, vb: VarBuilder) -> Result<Self> {
        let &VitConfig { width, patch_size, positions, registers, .. } = config;
        let get_tokens =
            |name, count: usize| vb.get_with_hints((1, count, width), name, INITIALISER);
        let kernel_shape = (width, patch_size, patch_size, 3);
        Ok(Self {
            patch_weight: vb.get_with_hints(kernel_shape, "patches.weight", INITIALISER)?,
            patch_bias: vb.get_with_hints(width, "patches.bias", init::ZEROS)?,
            positions: get_tokens("positions", 1 + positions.pow(2))?,
            class_token: get_tokens("class_token", 1)?,
            registers: (registers > 0).then(|| get_tokens("registers", registers)).transpose()?,
            config: config.clone(),
        })
    }

    /// Maps `images`, `[batch, height, width, 3]`, to `[batch * windows², tokens, width]` in f32.
    /// They are padded with zeros to whole patches and windows.
    pub fn forward(&self, images: &Tensor) -> Result<(Tensor, WindowLayout)> {
        let VitConfig { width, patch_size, windows, positions: side, registers, antialias, .. } =
            self.config;
        let (batch_size, image_height, image_width, _) = images.dims4()?;
        let grid = Size::new(image_width.div_ceil(patch_size), image_height.div_ceil(patch_size));
        let window = Size::new(grid.width.div_ceil(windows), grid.height.div_ceil(windows));
        let layout =
            WindowLayout { grid, window, windows_per_side: windows, prefix_length: 1 + registers };
        let padded = Size::new(windows * window.width, windows * window.height);
        let images = images
            .pad_with_zeros(1, 0, padded.height * patch_size - image_height)?
            .pad_with_zeros(2, 0, padded.width * patch_size - image_width)?;
        let patches = layout.split_windows(&images, patch_size)?;

        let table = self.positions.narrow(1, 1, side * side)?.reshape((side, side, width))?;
        let positions = interpolate_positions(&table, padded, antialias)?.unsqueeze(0)?;
        let weight = self.patch_weight.flatten_from(1)?;
        let patches = ops::linear(&patches, &weight, Some(&self.patch_bias), Epilogue::default())?;
        let patches = ops::add(&patches, &layout.split_windows(&positions, 1)?)?;

        let class_token = (&self.class_token + self.positions.narrow(1, 0, 1)?)?;
        let prefix =
            Tensor::cat(&Vec::from_iter([&class_token].into_iter().chain(&self.registers)), 1)?;
        let window_count = batch_size * windows * windows;
        let prefix =
            prefix.broadcast_as((window_count, layout.prefix_length, width))?.contiguous()?;
        let patches = ops::to_full_precision(&patches)?.reshape((window_count, (), width))?;
        Ok((Tensor::cat(&[prefix, patches], 1)?, layout))
    }
}

impl WindowLayout {
    /// Converts `[batch, height, width, channels]` to
    /// `[batch, windows², patches of a window, patch_size² * channels]`.
    fn split_windows(&self, x: &Tensor, patch_size: usize) -> Result<Tensor> {
        let ((batch_size, _, _, channel_count), count) = (x.dims4()?, self.windows_per_side);
        let (Size { width, height }, row_length) = (self.window, patch_size * channel_count);
        x.reshape(&[batch_size, count, height, patch_size, count, width, row_length][..])?
            .permute(&[0usize, 1, 4, 2, 5, 3, 6][..])?
            .reshape((batch_size, count * count, height * width, patch_size * row_length))
    }

    /// Converts `[batch * windows², tokens, width]` to `[batch, grid height, grid width, width]`.
    pub fn merge_windows(&self, x: &Tensor) -> Result<Tensor> {
        let (Self { grid, window, windows_per_side, prefix_length }, (window_count, length, width)) =
            (self, x.dims3()?);
        let batch_size = window_count / windows_per_side.pow(2);
        let get_row = |index: usize| {
            let (image, patch) = (index / grid.area(), index % grid.area());
            let (y, x) = (patch / grid.width, patch % grid.width);
            let window_index = (image * windows_per_side + y / window.height) * windows_per_side
                + x / window.width;
            let token = prefix_length + y % window.height * window.width + x % window.width;
            (window_index * length + token) as u32
        };
        let row_count = batch_size * grid.area();
        let rows = runtime::upload((0..row_count).map(get_row).collect(), row_count, x.device())?;
        x.flatten_to(1)?.index_select(&rows, 0)?.reshape((
            batch_size,
            grid.height,
            grid.width,
            width,
        ))
    }
}
