//! The types in which a part's config describes its behaviour under fine-tuning.

/// How fine-tuning initialises a parameter from the trained tensor of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    /// Copies the tensor if the shapes are equal.
    Whole,
    /// An embedding table: if the row counts differ, copies the leading rows.
    LeadingRows,
    /// A classifier: copies each row by class name, and then the no-object row.
    RowsByClass,
    /// Only training uses the parameter. Fine-tuning reinitialises it, and exports omit it.
    TrainingOnly,
}

impl Transfer {
    /// Returns [`Transfer::LeadingRows`] if the last component of `name` is `table`, and otherwise
    /// [`Transfer::Whole`].
    pub fn from_name(name: &str) -> Self {
        if name.rsplit('.').next() == Some("table") { Self::LeadingRows } else { Self::Whole }
    }
}

/// What a change of one setting means for trained weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SettingEffect {
    /// The weights stay valid: the setting affects only training, post-processing, or the row count
    /// of an embedding table.
    Compatible,
    /// The model is another architecture. Tensors of the same name and shape are still useful.
    ChangesArchitecture,
    /// As [`SettingEffect::ChangesArchitecture`], and the trained backbone is of no use.
    ReplacesBackbone,
    /// As [`SettingEffect::ChangesArchitecture`], and the trained class head is of no use.
    ReplacesClassHead,
}
