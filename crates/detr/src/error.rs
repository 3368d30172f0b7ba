/// An error in building, loading or running a model.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An error of a part or a tensor op.
    #[error(transparent)]
    Tensor(#[from] candle_core::Error),
    /// A file could not be read or written.
    #[error(transparent)]
    Data(#[from] detr_data::Error),
    /// A part's kind is not registered, or its settings are invalid.
    #[error(transparent)]
    Part(#[from] detr_core::PartError),
    /// Weights or outputs contain NaN or an infinity. The string names them.
    #[error("{0} not finite: the weights have diverged or are damaged")]
    NonFinite(String),
    /// Weights are missing or do not match the model, or an argument is invalid for it.
    #[error("{0}")]
    Invalid(String),
}

/// The result of building, loading or running a model.
pub type Result<T, E = Error> = std::result::Result<T, E>;
