//! Initial parameters: random initialisation, or the weights of a trained model.

use candle_core::{Device, Tensor};
use detr::candle_nn::{self, Module, VarBuilder};
use detr::detr_transformer::{Dimensions, Encoder, EncoderConfig};
use detr::{Blueprint, Initialisation, Weights};
use detr_core::Category;
use detr_nn::{FeatureMap, Pass};
use detr_train::{Batch, Lab, Learner};
use serde::{Deserialize, Serialize};

fn to_vec(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

#[test]
fn initialisation_matches_paper() {
    let lab = Lab::default();
    let recipe = lab.recipe("paper", &[], &["model.backbone.depth=18"]).unwrap();
    let weights = Learner::from_scratch(&lab, &recipe, &Blueprint::coco().categories, &Device::Cpu)
        .unwrap()
        .params
        .values();
    for (name, bound) in [
        ("encoder.layers.0.self_attn.q_proj.weight", 0.0765),
        ("decoder.layers.5.cross_attn.out_proj.weight", 0.1083),
        ("decoder.layers.1.ffn.fc1.weight", 0.0510),
        ("decoder.layers.1.ffn.fc1.bias", 0.0625),
        ("decoder.layers.1.self_attn.v_proj.bias", 0.0),
        ("decoder.class_head.weight", 0.0625),
        ("projection.weight", 0.0442),
    ] {
        let max_magnitude = to_vec(&weights[name]).into_iter().map(f32::abs).fold(0.0, f32::max);
        assert!((max_magnitude - bound).abs() < 2e-4, "{name}: {max_magnitude}");
    }
    let get_bias = |stack: &str, layer: usize| {
        to_vec(&weights[&format!("{stack}.layers.{layer}.ffn.fc2.bias")])
    };
    assert!(
        get_bias("encoder", 0) == get_bias("encoder", 5)
            && get_bias("encoder", 0) != get_bias("decoder", 0)
    );
    assert!(
        (to_vec(&weights["decoder.queries.table"].sqr().unwrap().mean_all().unwrap())[0] - 1.0)
            .abs()
            < 0.03
    );
}

#[test]
fn fine_tuning_keeps_classes_by_name_and_common_queries() {
    let lab = Lab::default();
    let create_categories = |names: &[&str]| {
        names.iter().enumerate().map(|(id, &name)| Category::thing(id, name)).collect::<Vec<_>>()
    };
    let trained = Learner::from_scratch(
        &lab,
        &lab.recipe("shapes", &[], &[]).unwrap(),
        &create_categories(&["cat", "dog", "cow"]),
        &Device::Cpu,
    )
    .unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    trained.get_weights().save(file.path()).unwrap();

    for query_count in [4, 25] {
        let start = Initialisation::TrainedModel {
            weights: Box::new(Weights::load(file.path().to_str().unwrap()).unwrap()),
            keep_classes: true,
        };
        let recipe = lab
            .recipe("shapes", &[], &["seed=1", &format!("model.decoder.queries={query_count}")])
            .unwrap();
        let tuned =
            Learner::new(&lab, &recipe, &create_categories(&["hen", "Cat"]), start, &Device::Cpu)
                .unwrap();
        let get_rows =
            |learner: &Learner, name: &str| learner.params.values()[name].to_vec2::<f32>().unwrap();

        let (old, new) = (
            get_rows(&trained, "decoder.class_head.weight"),
            get_rows(&tuned, "decoder.class_head.weight"),
        );
        assert!(!old.contains(&new[0]) && new[1] == old[0] && new[2] == old[3]);
        let (old, new) = (
            get_rows(&trained, "decoder.queries.table"),
            get_rows(&tuned, "decoder.queries.table"),
        );
        assert_eq!(old[..query_count.min(10)], new[..query_count.min(10)]);
        assert!((1..query_count).all(|row| !new[..row].contains(&new[row])));
        assert!(
            tuned.initialization_messages[0]
                .contains(&format!("keeps {} of the 10", query_count.min(10)))
        );
    }
}

/// An encoder of one candle-nn layer. With `detaches`, no gradient reaches the layer.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct StockConfig {
    detaches: bool,
}

impl EncoderConfig for StockConfig {
    fn build(&self, shape: &Dimensions, vb: VarBuilder) -> candle_core::Result<Box<dyn Encoder>> {
        let linear = candle_nn::linear(shape.width, shape.width, vb)?;
        Ok(Box::new(StockEncoder { linear, detaches: self.detaches }))
    }
}

struct StockEncoder {
    linear: candle_nn::Linear,
    detaches: bool,
}

impl Encoder for StockEncoder {
    fn forward(
        &self,
        features: &FeatureMap,
        _: Option<&Tensor>,
        _: &mut Pass,
    ) -> candle_core::Result<FeatureMap> {
        let residual = self.linear.forward(&features.values)?.tanh()?;
        features
            .derive((&features.values + if self.detaches { residual.detach() } else { residual })?)
    }
}

#[test]
fn candle_nn_encoder_trains_and_missing_gradient_is_reported() {
    let mut lab = Lab::default();
    lab.parts.encoders.register::<StockConfig>("stock", |config| Box::new(config));
    let step_changes_weight = |setting: &str| {
        let recipe = lab.recipe("shapes", &[], &["model.encoder.kind=stock", setting])?;
        let scenes = lab.open_data(&recipe)?.training()?.dataset;
        let mut learner = Learner::from_scratch(&lab, &recipe, scenes.categories(), &Device::Cpu)?;
        let before = to_vec(&learner.params.values()["encoder.weight"]);
        learner.step(&[Batch::load(&*scenes, &[0], &recipe, 0, &Device::Cpu)?], 1.0)?;
        anyhow::Ok(before != to_vec(&learner.params.values()["encoder.weight"]))
    };
    assert!(step_changes_weight("model.encoder.detaches=false").unwrap());
    assert!(
        step_changes_weight("model.encoder.detaches=true")
            .unwrap_err()
            .to_string()
            .contains("no gradient reaches encoder.bias, encoder.weight")
    );
}
