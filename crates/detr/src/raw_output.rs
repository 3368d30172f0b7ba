//! The tensors of a forward pass before post-processing, and the file that stores them.

use crate::error::{Error, Result};
use crate::model::Output;
use crate::predictor::{Prediction, Predictor};
use crate::weights::TensorFile;
use candle_core::{D, DType, Device, Tensor};
use detr_core::{Scoring, Size};
use detr_data::{RgbImage, get_image_size};
use detr_nn::PredictionSet;
use serde_json::json;
use std::collections::BTreeMap;
use std::path::Path;

/// The version of the file that [`Predictor::write_raw_outputs`] writes.
const FORMAT: u32 = 1;

/// The model's output for one image, in f32 on the CPU. A [`Detection::query`] indexes `queries`.
///
/// [`Detection::query`]: detr_core::Detection::query
#[derive(Clone, Debug)]
pub struct RawOutput {
    /// `[layers, queries, classes]`, with a last no-object logit under softmax scoring.
    pub logits: Tensor,
    /// `[layers, queries, 4]`: `(cx, cy, w, h)`, normalised by `image_size`.
    pub boxes: Tensor,
    /// `[layers, queries, width]`: each decoder layer's output after the final norm, which the heads read.
    pub decoder_states: Tensor,
    /// `[tokens, width]`: the encoder's output. Its levels are concatenated, each in row-major order.
    pub memory: Tensor,
    /// The size of each level of `memory`.
    pub level_sizes: Vec<Size>,
    /// The size of the image before it was resized.
    pub image_size: Size,
    /// The activation that converts `logits` to probabilities.
    pub scoring: Scoring,
}

impl RawOutput {
    fn from_output(output: &Output, image_size: Size) -> Result<Self> {
        let to_host =
            |tensor: Tensor| tensor.detach().to_dtype(DType::F32)?.to_device(&Device::Cpu);
        let stack_layers = |get_tensor: fn(&PredictionSet) -> &Tensor| {
            let layers: Vec<_> = output.sets.iter().map(get_tensor).collect();
            if layers.iter().any(|layer| layer.shape() != layers[0].shape()) {
                return Err(Error::Invalid(format!(
                    "raw output needs one shape in all of the decoder's prediction sets, got {:?}",
                    Vec::from_iter(layers.iter().map(|layer| layer.shape()))
                )));
            }
            Ok(to_host(Tensor::cat(&layers, 0)?)?)
        };
        Ok(Self {
            logits: stack_layers(|set| &set.logits)?,
            boxes: stack_layers(|set| &set.boxes)?,
            decoder_states: stack_layers(|set| &set.embeddings)?,
            memory: to_host(output.memory_tokens.flatten_to(D::Minus2)?)?,
            level_sizes: output.level_sizes.clone(),
            image_size,
            scoring: output.get_final_predictions().scoring,
        })
    }
}

impl Predictor {
    /// Like [`Predictor::predict`], and also returns the tensors of the same forward pass. Under
    /// tiled inference, they are those of the pass on the full `image`.
    #[doc(alias = "output_hidden_states")]
    pub fn predict_with_raw_output(&self, image: &RgbImage) -> Result<(Prediction, RawOutput)> {
        let (prediction, output) = self.predict_with_output(image)?;
        Ok((prediction, RawOutput::from_output(&output, get_image_size(image))?))
    }

    /// Writes `outputs`, each with the name of its image, to the safetensors file `path`, which it
    /// replaces. The entry at index `N` becomes `logits.N`, `boxes.N`, `decoder_states.N` and
    /// `memory.N`. The metadata key `detr` has the images' names and sizes and the classes, as JSON.
    pub fn write_raw_outputs(&self, path: &Path, outputs: &[(String, RawOutput)]) -> Result<()> {
        let (mut tensors, mut images) = (BTreeMap::new(), Vec::new());
        for (index, (file, output)) in outputs.iter().enumerate() {
            let RawOutput { logits, boxes, decoder_states, memory, level_sizes, .. } = output;
            for (name, tensor) in [
                ("logits", logits),
                ("boxes", boxes),
                ("decoder_states", decoder_states),
                ("memory", memory),
            ] {
                tensors.insert(format!("{name}.{index}"), tensor.clone());
            }
            let Size { width, height } = output.image_size;
            images.push(json!({ "file": file, "width": width, "height": height, "level_sizes": level_sizes }));
        }
        let classes = self.blueprint().categories.iter();
        let classes = classes.map(|class| json!({ "category_id": class.id, "label": class.name }));
        let header = json!({
            "images": images,
            "classes": Vec::from_iter(classes),
            "scoring": outputs.first().map(|(_, output)| output.scoring),
            "zero_ablated": self.get_zero_ablation().list_site_names(),
        });
        TensorFile::write(path, FORMAT, &header, &tensors)
    }
}
