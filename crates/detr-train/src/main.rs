//! The command line, with the built-in parts.

#[global_allocator]
static ALLOCATOR: detr_nn::runtime::Aligned = detr_nn::runtime::Aligned;

fn main() -> std::process::ExitCode {
    detr_train::Lab::default().run()
}
