/// A smooth activation function of the form `x * gate(x)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// The gate is the standard normal distribution function (Hendrycks and Gimpel 2016).
    Gelu,
    /// The gate is the sigmoid (Elfwing et al. 2018).
    Silu,
}
