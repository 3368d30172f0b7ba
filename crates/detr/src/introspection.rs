//! What a trainer needs to know about a model. Each method asks the parts' configs, so that
//! no caller reads a part's settings.

use crate::config::{ModelConfig, PartConfigs};
use crate::error::Result;
use crate::model::list_mask_levels;
use crate::parts::Parts;
use crate::prefixes::{BACKBONE, DECODER, ENCODER, MASK_HEAD, NECK, POSITION, split_prefix};
use detr_nn::{Transfer, list_shapes};

impl ModelConfig {
    /// Returns the number of object queries in training, over all groups, or 1 if it is not fixed.
    pub fn count_training_queries(&self, parts: &Parts) -> Result<usize> {
        Ok(parts.decoders.parse_config(&self.decoder)?.count_training_queries().unwrap_or(1))
    }

    /// Returns the recipe key and the value of the number of object queries, if that is a setting.
    pub fn get_query_count_setting(&self, parts: &Parts) -> Result<Option<(String, usize)>> {
        let decoder = parts.decoders.parse_config(&self.decoder)?;
        let key = decoder.get_query_count_key().map(|key| format!("model.decoder.{key}"));
        Ok(key.zip(decoder.queries()))
    }

    /// Returns the recipe key of the backbone's number of frozen stages, if that is a setting.
    pub fn get_frozen_stages_key(&self, parts: &Parts) -> Result<Option<String>> {
        let key = parts.backbones.parse_config(&self.backbone)?.get_frozen_stages_key();
        Ok(key.map(|key| format!("model.backbone.{key}")))
    }

    /// Returns the number of backbone layers that follow the parameter `name`, or 0 outside the backbone.
    pub fn count_later_backbone_layers(&self, name: &str, parts: &Parts) -> Result<usize> {
        let (BACKBONE, name) = split_prefix(name) else { return Ok(0) };
        Ok(parts.backbones.parse_config(&self.backbone)?.count_later_layers(name))
    }

    /// Returns the numbers of encoder layers and of decoder layers that record attention weights.
    pub fn count_attention_layers(&self, parts: &Parts) -> Result<[usize; 2]> {
        let PartConfigs { encoder, decoder, .. } = self.parse_parts(parts)?;
        Ok([encoder.count_attention_layers(), decoder.count_attention_layers()])
    }

    /// Whether the decoder may return the outputs of intermediate layers, for auxiliary losses.
    pub fn has_auxiliary_outputs(&self, parts: &Parts) -> Result<bool> {
        Ok(parts.decoders.parse_config(&self.decoder)?.has_auxiliary_outputs())
    }

    /// Removes the settings that have no effect in this model, so that equivalent configs compare equal.
    pub fn remove_inert_settings(&mut self, parts: &Parts) -> Result<()> {
        let PartConfigs { position, encoder, decoder, .. } = self.parse_parts(parts)?;
        let has_positions = position.encodes_positions();
        for (part, keys) in [
            (&mut self.encoder, encoder.list_inert_keys(has_positions)),
            (&mut self.decoder, decoder.list_inert_keys(has_positions)),
        ] {
            part.settings.retain(|key, _| !keys.contains(&key));
        }
        Ok(())
    }

    /// Adapts a detector's config to the mask head that was just added to it: disables tiled
    /// inference, which merges boxes only, and limits the head to the available feature maps.
    pub fn fit_to_new_mask_head(&mut self, parts: &Parts) -> Result<()> {
        let configs = self.parse_parts(parts)?;
        let Some((part, mask_head)) = self.masks.as_mut().zip(configs.mask_head) else {
            return Ok(());
        };
        let (level_count, _) = list_shapes(|vb| -> Result<_> {
            let backbone = configs.backbone.build(vb.pp(BACKBONE))?;
            let neck =
                configs.neck.build(&backbone.levels(), self.transformer.width, vb.pp(NECK))?;
            Ok(list_mask_levels(&*backbone, &*neck).len())
        });
        mask_head.fit_to_level_count(part, level_count?);
        self.tile_size = 0;
        Ok(())
    }

    /// Lists the parameter prefixes of the parts for which
    /// [`Detr::count_multiply_adds`](crate::Detr::count_multiply_adds) is only a lower bound: those
    /// with a plug-in that does not declare `is_fully_counted`.
    pub fn list_partially_counted_parts(&self, parts: &Parts) -> Result<Vec<&'static str>> {
        let PartConfigs { backbone, neck, position, encoder, decoder, layers, mask_head } =
            self.parse_parts(parts)?;
        let is_ffn_counted = self.transformer.feed_forward == 0 || layers.ffn.is_fully_counted();
        let are_encoder_layers_counted = encoder.count_attention_layers() == 0
            || (is_ffn_counted && layers.encoder_self_attention.is_fully_counted());
        let are_decoder_layers_counted = decoder.count_attention_layers() == 0
            || (is_ffn_counted
                && layers.decoder_self_attention.is_fully_counted()
                && layers.cross_attention.is_fully_counted());
        let is_counted = [
            (BACKBONE, backbone.is_fully_counted()),
            (NECK, neck.is_fully_counted()),
            (POSITION, position.is_fully_counted()),
            (ENCODER, encoder.is_fully_counted() && are_encoder_layers_counted),
            (DECODER, decoder.is_fully_counted() && are_decoder_layers_counted),
            (MASK_HEAD, mask_head.is_none_or(|head| head.is_fully_counted())),
        ];
        Ok(is_counted.iter().filter(|(_, is_counted)| !is_counted).map(|&(name, _)| name).collect())
    }
}

impl PartConfigs {
    /// Asks the part that owns the parameter `name` how fine-tuning initialises it.
    pub(crate) fn get_transfer(&self, name: &str) -> Transfer {
        match split_prefix(name) {
            (BACKBONE, name) => self.backbone.get_transfer(name),
            (NECK, name) => self.neck.get_transfer(name),
            (POSITION, name) => self.position.get_transfer(name),
            (ENCODER, name) => self.encoder.get_transfer(name),
            (DECODER, name) => self.decoder.get_transfer(name),
            (_, name) => Transfer::from_name(name),
        }
    }
}
