use super::Rotary;
use candle_core::{Device, Result};
use detr_nn::check::sample_normal;
use detr_nn::detr_core::{Seed, Size};
use detr_nn::{AttentionSite, FeatureMap, Padding, Params, Pass};
use detr_transformer::{Dimensions, EncoderConfig, Tokens, TransformerEncoderConfig};
use std::collections::HashMap;

/// All tokens are equal, so only the encoding can make their attention scores differ.
#[test]
fn encoder_attention_scores_depend_only_on_relative_position() -> Result<()> {
    let (size, site) = (Size::new(5, 4), AttentionSite::Encoder(0));
    let dimensions = Dimensions { width: 16, heads: 2, feed_forward: 0, ..Default::default() };
    let encoder = TransformerEncoderConfig { layers: 1, ..Default::default() }
        .build(&dimensions, Params::new(Seed(0), &Device::Cpu).builder())?;
    let values = sample_normal(&[16], Seed(1))?.broadcast_as((1, 4, 5, 16))?.contiguous()?;
    let features = FeatureMap { values, padding: Padding { full: size, valid: vec![size] } };
    let tokens = Tokens::new(&[features], &Rotary { max_frequency: 4.0 })?;
    let mut pass = Pass::inference().with_attention_recording(&[site]);
    encoder.forward_tokens(&tokens, &mut pass)?;

    for log_weights in
        pass.get_attention_weights(site).unwrap().squeeze(0)?.log()?.to_vec3::<f32>()?
    {
        let mut scores_by_offset = HashMap::new();
        for (query, key) in (0..20).flat_map(|query| (0..20).map(move |key| (query, key))) {
            // Subtracting the query's score for itself cancels the softmax's denominator.
            let score = log_weights[query][key] - log_weights[query][query];
            let offset = [4 + key % 5 - query % 5, 3 + key / 5 - query / 5];
            let expected = *scores_by_offset.entry(offset).or_insert(score);
            assert!((score - expected).abs() < 1e-4, "{score} != {expected} at {offset:?}");
        }
        // One step along x and one along y both change the score, and differently.
        let [right, down] = [[5, 3], [4, 4]].map(|offset| scores_by_offset[&offset]);
        assert!([right, down, right - down].iter().all(|change| change.abs() > 1e-3));
    }
    Ok(())
}
