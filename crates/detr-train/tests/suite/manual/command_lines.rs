//! The `detr-train` command lines in the manual's shell blocks parse, and name what exists.

use crate::markdown::Page;
use crate::sandbox::Sandbox;
use crate::workspace::{assert_no_violations, resolve_path};
use detr_train::Lab;

/// Returns the arguments of each call of `detr-train` in `script`, with its variables expanded.
fn extract_command_lines(script: &str) -> Vec<String> {
    let mut variables = Vec::new();
    let mut command_lines = Vec::new();
    for line in script.lines() {
        let mut line = format!("{} ", line.split(" #").next().unwrap());
        if let Some((name, value)) = line.split_once("=\"") {
            variables.push((format!("${name}"), value.replace('"', "")));
            continue;
        }
        for (name, value) in &variables {
            line = line.replace(name, value);
        }
        let arguments = match line.starts_with("cargo ") {
            // Another build may have other flags.
            true if line.contains("emulated-gpu") => None,
            true => line.split_once(" -- ").filter(|(cargo, _)| cargo.contains("-p detr-train")),
            false => line.split_once("detr-train "),
        };
        command_lines.extend(arguments.map(|(_, arguments)| arguments.trim().to_owned()));
    }
    command_lines
}

fn check_command_line(line: &str) -> Result<(), String> {
    // clap validates the flags and values before `--help`, and then exits without running the command.
    let output = Sandbox::new().build_command(line).arg("--help").output().unwrap();
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    let words: Vec<_> = line.split_whitespace().collect();
    if let ["ablate", arguments @ ..] = &words[..] {
        let help = String::from_utf8_lossy(&output.stdout);
        let (_, known_studies) = help.split_once("Studies:").unwrap();
        let mut studies = arguments.iter().take_while(|word| !word.starts_with('-'));
        let is_known = |study: &str| {
            known_studies.contains(&format!("\n  {study} ")) || resolve_path(study).is_file()
        };
        if let Some(study) = studies.find(|study| !is_known(study)) {
            return Err(format!("unknown study `{study}`"));
        }
    }
    let list_values = |flag| -> Vec<_> {
        words.windows(2).filter(|pair| pair[0] == flag).map(|pair| pair[1]).collect()
    };
    let recipe = list_values("--recipe").pop().unwrap_or("shapes");
    let recipe = Lab::default().recipe(recipe, &list_values("--ablation"), &list_values("--set"));
    recipe.map(drop).map_err(|error| format!("{error:#}"))
}

#[test]
fn documented_command_lines_are_valid() {
    let pages = Page::read_all();
    let scripts = pages.iter().flat_map(|page| page.list_code_blocks("sh"));
    let lines: Vec<_> = scripts.flat_map(extract_command_lines).collect();
    assert!(lines.len() > 20, "only {} command lines were found", lines.len());
    let get_violation =
        |line: &String| Some(format!("{line}: {}", check_command_line(line).err()?));
    assert_no_violations(&lines.iter().filter_map(get_violation).collect::<Vec<_>>());
}

#[test]
fn invalid_command_lines_are_detected() {
    for line in [
        "eval --no-such-flag",
        "--precision f8",
        "--recipe no-such-recipe",
        "--set model.no_such_key=1",
        "ablate no-such-study",
    ] {
        assert!(check_command_line(line).is_err(), "{line}");
    }
}
