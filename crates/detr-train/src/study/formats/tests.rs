use super::csv::render_csv;
use super::templates::{render_html, render_latex, render_markdown};
use crate::study::metric::{ComparisonMetric, Metric};
use crate::study::report::{ReportRow, StudyReport, StudyTable};
use crate::study::statistics::{Difference, Test};

/// Text with the special characters of every format, and with template syntax.
const SPECIAL_TEXT: &str = "=<b>|a_b\n\\50% & {{ 1 }}";
/// The end of the note on the diverged run of [`build_report`].
const DIVERGENCE_NOTE: &str = " diverged with seed 7. A diverged run scores 0 in the mean and in the interval, which is then only approximate.";

/// Returns a report of two studies with one row each. `text` is every name that a user can choose.
fn build_report(text: &str, is_gflops_partial: bool) -> StudyReport {
    let mut row = ReportRow {
        name: text.into(),
        parameters: 1234,
        gflops: 2.5,
        is_gflops_partial,
        ap: Some(0.5),
        ap_by_seed: vec![0.4, 0.6],
        diverged_seeds: vec![7],
        ..ReportRow::default()
    };
    let test = Some(Test::PairedT);
    row.set_difference(Difference { change: Some(-0.02), margin: Some(0.01), test });
    let study = StudyTable {
        name: text.into(),
        description: String::new(),
        compare: ComparisonMetric::Ap,
        metric: Metric::Ap,
        timed: false,
        rows: vec![row],
    };
    StudyReport {
        recipe: text.into(),
        seed_count: 2,
        studies: vec![study; 2],
        recipe_toml: text.into(),
    }
}

#[test]
fn markdown_has_one_escaped_table_per_study() {
    let markdown = render_markdown(&build_report(SPECIAL_TEXT, false)).unwrap();
    let escaped = r"=&lt;b\>\|a\_b \\50% \& {{ 1 }}";
    let expected_table = format!(
        "\n## {escaped}\n\n\
         | ablation | parameters | GFLOPs | AP | AP50 | APS | APM | APL | ΔAP (95%) | test | effect | paper's ΔAP |\n\
         |---|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|\n\
         | {escaped} | 1,234 | 2.5 | 50.0 | n/a | n/a | n/a | n/a | -2.0 ± 1.0 | paired t | resolved; 1 diverged |  |\n\
         \nThe row {escaped}{DIVERGENCE_NOTE}\n"
    );
    assert!(markdown.starts_with(&format!("# Ablations\n\nRecipe {escaped}. ")), "{markdown}");
    assert!(markdown.ends_with(&format!("COCO.\n{}", expected_table.repeat(2))), "{markdown}");
}

#[test]
fn latex_has_one_escaped_table_per_study() {
    let latex = render_latex(&build_report(SPECIAL_TEXT, false)).unwrap();
    let escaped = r"=$<$b$>$$|$a\_b \textbackslash{}50\% \& \{\{ 1 \}\}";
    let expected_start = format!(
        "\\begin{{table}}\n\\centering\\scriptsize\\setlength{{\\tabcolsep}}{{3pt}}\n\\caption{{{escaped}. Recipe {escaped}. "
    );
    let expected_end = r"COCO. The row NAMENOTE}
\begin{tabular}{lrrrrrrrrrrr}
\hline
ablation & parameters & GFLOPs & AP & AP50 & APS & APM & APL & $\Delta$AP (95\%) & test & effect & paper's $\Delta$AP \\
\hline
NAME & 1,234 & 2.5 & 50.0 & n/a & n/a & n/a & n/a & -2.0 $\pm$ 1.0 & paired t & resolved; 1 diverged &  \\
\hline
\end{tabular}
\end{table}
"
    .replace("NAME", escaped).replace("NOTE", DIVERGENCE_NOTE);
    let (first, second) = latex.split_once("\n\n").unwrap();
    assert_eq!(format!("{first}\n"), second);
    assert!(second.starts_with(&expected_start) && second.ends_with(&expected_end), "{second}");
}

#[test]
fn html_and_csv_escape_user_text() {
    let report = build_report(SPECIAL_TEXT, false);
    let html = render_html(&report).unwrap();
    assert!(html.contains("<td>=&lt;b&gt;|a_b") && !html.contains("<b>"), "{html}");
    assert_eq!(html.matches("<svg").count(), 6);
    assert_eq!(render_csv(&report).unwrap().matches(&format!("\"'{SPECIAL_TEXT}\"")).count(), 4);
}

#[test]
fn partial_gflop_count_is_marked_in_every_format() {
    for is_partial in [false, true] {
        let report = build_report("row", is_partial);
        let documents = [render_markdown, render_latex, render_html].map(|render| render(&report));
        for document in documents.map(Result::unwrap).into_iter().chain([report.format_tables()]) {
            assert_eq!(document.contains("2.5 (partial)"), is_partial, "{document}");
        }
        assert!(
            render_csv(&report).unwrap().ends_with(&format!(",{is_partial},,paired_t,true,,7,,\n"))
        );
    }
}
