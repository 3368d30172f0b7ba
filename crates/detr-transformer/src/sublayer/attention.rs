use super::mixed_precision::{apply_epilogue, check_output_shape, run_in_full_precision};
use super::packing::KeyPacking;
use crate::dimensions::Dimensions;
use crate::position::QueryKeyTransform;
use candle_core::{D, Result, Tensor, bail};
use candle_nn::VarBuilder;
use detr_nn::ops::{self, AttentionOptions, Epilogue};
use detr_nn::{AblationSite, AttentionSite, Branch, Padding, Pass};

/// The attention module of a layer, with its projections, but without its residual connection and norm.
pub trait Attention: Send + Sync {
    /// Takes the queries, `[batch, queries, width]`, and the keys and the values, each
    /// `[batch, keys, width]`, in f32. Additive position encodings are already in the queries and
    /// the keys. The output has the queries' shape.
    fn forward(
        &self,
        inputs: [&Tensor; 3],
        context: &AttentionContext,
        pass: &mut Pass,
    ) -> Result<Tensor>;

    /// Like [`Attention::forward`], but the inputs are `[batch, ..., width]` and may be bf16, the
    /// queries may form several [groups](AttentionContext::groups), and `epilogue`, the residual
    /// connection and its dropout, is applied to the output.
    fn forward_fused(
        &self,
        inputs: [&Tensor; 3],
        context: &AttentionContext,
        epilogue: Epilogue,
        pass: &mut Pass,
    ) -> Result<Tensor> {
        let [queries, keys, values] =
            inputs.map(|x| ops::to_full_precision(x)?.reshape((x.dim(0)?, (), x.dim(D::Minus1)?)));
        let y = apply_per_group(context.groups, [&queries?, &keys?, &values?], |inputs| {
            let y = self.forward(inputs, &AttentionContext { groups: 1, ..*context }, pass)?;
            check_output_shape("attention", &y, inputs[0]).map(|()| y)
        })?;
        apply_epilogue(y.reshape(inputs[0].shape())?, epilogue)
    }
}

/// The settings of an [`Attention`].
pub trait AttentionConfig {
    /// Builds the module of one layer. Its keys come from `level_count` feature maps, or from the
    /// object queries if that is 0. The prefix `norm` in `vb` belongs to the sublayer's norm.
    fn build(
        &self,
        dimensions: &Dimensions,
        level_count: usize,
        vb: VarBuilder,
    ) -> Result<Box<dyn Attention>>;

    /// Whether this is the paper's multi-head attention. A conditional decoder replaces that with
    /// its own attention, and rejects any other.
    fn is_standard_multi_head(&self) -> bool {
        false
    }

    /// Whether [`detr_nn::ops`] runs all of its matrix products, so that its GFLOP count is complete.
    fn is_fully_counted(&self) -> bool {
        false
    }
}

/// What an [`Attention`] needs beside its queries, keys and values.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct AttentionContext<'a> {
    /// Which attention of which layer this is.
    pub site: AttentionSite,
    /// The size and the padding mask of each level of the keys, whose tokens are concatenated in
    /// this order. Empty in the decoder's self-attention. See [`iter_padding_mask`](crate::iter_padding_mask).
    pub levels: &'a [Padding],
    /// The position encoding's transform, for projected queries and keys that are image tokens.
    pub transform: Option<&'a QueryKeyTransform>,
    /// In the cross-attention of a deformable decoder, each query's reference point `(x, y)` or box
    /// `(cx, cy, w, h)`: `[batch or 1, queries, 2 or 4]`, normalised by the unpadded image's size.
    pub references: Option<&'a Tensor>,
    /// The number of equal groups of queries, each of which attends only to itself. It is always 1
    /// in [`Attention::forward`], where the groups are folded into the batch.
    pub groups: usize,
}

impl AttentionContext<'_> {
    /// Computes scaled dot-product attention on projected queries, keys and values, each
    /// `[batch, ..., heads * head_width]`, and returns the concatenated heads.
    ///
    /// It applies [`AttentionContext::transform`], the key padding mask and dropout on the attention
    /// weights. If `pass` requests it, it records those weights, and sets heads to zero.
    #[doc(alias = "scaled_dot_product_attention")]
    pub fn compute_attention(
        &self,
        [queries, keys, values]: [&Tensor; 3],
        heads: usize,
        dropout_rate: f32,
        pass: &mut Pass,
    ) -> Result<Tensor> {
        let queries_are_image_tokens = matches!(self.site, AttentionSite::Encoder(_));
        let query_transform = self.transform.filter(|_| queries_are_image_tokens);
        let queries = apply_transform(query_transform, queries, heads)?;
        let keys = apply_transform(self.transform, keys, heads)?;

        let packing = KeyPacking::new(self.levels);
        let (keys, values, padding) = match (&packing, self.levels) {
            (Some(packing), _) => {
                (packing.pack(&keys)?, packing.pack(values)?, Some(&packing.padding))
            }
            (None, [level]) => (keys, values.clone(), Some(level)),
            (None, _) => (keys, values.clone(), None),
        };
        let options = AttentionOptions {
            padding,
            dropout: pass.dropout(dropout_rate),
            ..AttentionOptions::default()
        };
        pass.record_attention_weights(self.site, || {
            let weights = ops::attention_weights(&queries, &keys, heads, options)?;
            packing.as_ref().map_or(Ok(weights.clone()), |packing| packing.unpack_weights(&weights))
        })?;
        let output = ops::attention(&queries, &keys, &values, heads, options)?;
        self.zero_ablated_heads(output, heads, pass)
    }

    /// Sets the heads that `pass` ablates to zero in `x`, `[batch, ..., head_count * head_width]`.
    pub(super) fn zero_ablated_heads(
        &self,
        x: Tensor,
        head_count: usize,
        pass: &mut Pass,
    ) -> Result<Tensor> {
        let branch = Branch::Attention(self.site);
        let is_zeroed = |&head: &usize| pass.visit_site(AblationSite { branch, head: Some(head) });
        let zeroed_heads: Vec<_> = (0..head_count).filter(is_zeroed).collect();
        if zeroed_heads.is_empty() {
            return Ok(x);
        }
        let width = x.dim(D::Minus1)?;
        let is_kept = |channel| !zeroed_heads.contains(&(channel / (width / head_count)));
        let mask = (0..width).map(|channel| f32::from(is_kept(channel)));
        let mask = Tensor::from_iter(mask, x.device())?;
        run_in_full_precision("head mask", &x, |x| x.broadcast_mul(&mask.to_dtype(x.dtype())?))
    }
}

/// Applies `transform`, if any, to `x`, `[batch, ..., heads * head_width]`.
pub fn apply_transform(
    transform: Option<&QueryKeyTransform>,
    x: &Tensor,
    heads: usize,
) -> Result<Tensor> {
    let Some(transform) = transform else { return Ok(x.clone()) };
    let (name, width) = ("position encoding's transform", x.dim(D::Minus1)?);
    if heads == 0 || !width.is_multiple_of(heads) {
        bail!("`width` must be divisible by `heads`, got a width of {width} and {heads} heads");
    }
    run_in_full_precision(name, x, |x| {
        let input = x.reshape((x.dim(0)?, (), heads, width / heads))?;
        let output = transform(&input)?;
        check_output_shape(name, &output, &input)?;
        output.reshape(x.shape())
    })
}

/// Calls `attend` with the `groups` equal groups of queries folded into the batch:
/// `[batch, queries, width]` becomes `[batch * groups, queries / groups, width]`, and back.
pub fn apply_per_group(
    groups: usize,
    inputs: [&Tensor; 3],
    attend: impl FnOnce([&Tensor; 3]) -> Result<Tensor>,
) -> Result<Tensor> {
    if groups == 1 {
        return attend(inputs);
    }
    let (batch, query_count, width) = inputs[0].dims3()?;
    if groups == 0 || !query_count.is_multiple_of(groups) {
        bail!("`groups` must divide the {query_count} queries, got {groups}");
    }
    let [queries, keys, values] =
        inputs.map(|x| x.reshape((batch * groups, query_count / groups, width)));
    attend([&queries?, &keys?, &values?])?.reshape((batch, query_count, width))
}
