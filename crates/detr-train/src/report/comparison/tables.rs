//! The tables of a comparison, in percent, which the terminal and the HTML page share.

use super::recipes::list_differing_values;
use super::{ComparisonReport, MetricDifferences, get_letter};
use crate::process::console::{format_count, format_percentage, format_table};
use detr_data::score::bootstrap::{ApComparison, Difference, MIN_IMAGE_COUNT, PqComparison};

/// A table of text, whose first column names the rows.
pub struct Table {
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    fn format(self) -> String {
        format_table(&Vec::from_iter(self.header.iter().map(String::as_str)), self.rows)
    }
}

/// The differences of one candidate from the baseline, for one kind of prediction.
pub struct Section {
    /// `boxes`, `masks` or `panoptic`.
    pub kind: &'static str,
    /// The letter of the candidate.
    pub letter: char,
    /// The metrics over all classes, by name.
    pub summary: Vec<(String, Difference)>,
    /// The name of the metric in `classes`.
    pub class_metric: &'static str,
    /// The classes that have a value, from the largest loss to the largest gain.
    pub classes: Vec<(String, Difference)>,
    /// The AP50 gain and the count of each error type. Panoptic segments have none.
    pub errors: Option<Table>,
}

impl Section {
    fn from_ap(kind: &'static str, letter: char, ap: &ApComparison, max_detections: usize) -> Self {
        let ar_at_cap = format!("AR{max_detections}");
        let names = [
            "AP", "AP50", "AP75", "AP small", "AP medium", "AP large", "AR1", "AR10", &ar_at_cap,
            "AR small", "AR medium", "AR large",
        ];
        let error_rows = ap.errors.a.iter().map(|(error_type, a)| {
            let b = ap.errors.b.get(error_type);
            let gains = [a, b].map(|errors| format_percentage(Some(errors.ap50_gain)));
            let counts = [a, b].map(|errors| format_count(errors.count as usize));
            let gain_change = format_change(Some(b.ap50_gain - a.ap50_gain));
            let count_change = format!("{:+}", b.count as i64 - a.count as i64);
            [&[error_type.as_str().into()][..], &gains, &[gain_change], &counts, &[count_change]].concat()
        });
        let error_header = vec![
            format!("errors of {kind}"),
            "AP50 gain, A".into(),
            format!("AP50 gain, {letter}"),
            format!("{letter} - A"),
            "count, A".into(),
            format!("count, {letter}"),
            format!("{letter} - A"),
        ];
        Self {
            kind,
            letter,
            summary: names.into_iter().map(String::from).zip(ap.list_summary_metrics()).collect(),
            class_metric: "AP",
            classes: sort_classes(ap.classes.iter().map(|class| (class.label.clone(), class.ap))),
            errors: Some(Table { header: error_header, rows: error_rows.collect() }),
        }
    }

    fn from_pq(letter: char, pq: &PqComparison) -> Self {
        let groups = [("", pq.all), (" things", pq.things), (" stuff", pq.stuff)];
        let summary = groups.into_iter().flat_map(|(suffix, group)| {
            [("PQ", group.pq), ("SQ", group.sq), ("RQ", group.rq)]
                .map(|(name, metric)| (format!("{name}{suffix}"), metric))
        });
        let classes = pq.classes.iter().map(|class| (class.label.clone(), class.quality.pq));
        Self {
            kind: "panoptic",
            letter,
            summary: summary.collect(),
            class_metric: "PQ",
            classes: sort_classes(classes),
            errors: None,
        }
    }
}

fn sort_classes(classes: impl Iterator<Item = (String, Difference)>) -> Vec<(String, Difference)> {
    let mut classes: Vec<_> = classes.filter(|(_, metric)| metric.a.or(metric.b).is_some()).collect();
    let get_key = |metric: &Difference| metric.difference.unwrap_or(f64::INFINITY);
    classes.sort_by(|(_, left), (_, right)| get_key(left).total_cmp(&get_key(right)));
    classes
}

/// Formats a difference of fractions in percentage points, with its sign.
fn format_change(fraction: Option<f64>) -> String {
    match fraction {
        None => format_percentage(None),
        Some(0.0) => "0.00".into(),
        Some(fraction) => format!("{:+.2}", 100.0 * fraction),
    }
}

impl ComparisonReport<'_> {
    /// Formats all tables for the terminal, with the metrics over all classes last.
    pub fn format_tables(&self) -> String {
        let (mut details, mut summaries) = (Vec::new(), Vec::new());
        for section in self.list_sections() {
            let [summary, classes] = self.build_metric_tables(&section);
            details.extend([classes].into_iter().chain(section.errors).filter(|table| !table.rows.is_empty()).map(Table::format));
            summaries.push(summary.format());
        }
        let recipes = self.build_recipe_table().map(|table| match table.rows.is_empty() {
            true => "the runs have the same recipe".into(),
            false => table.format(),
        });
        let blocks = details.into_iter().chain(recipes).chain(summaries);
        Vec::from_iter(blocks.chain([self.describe_intervals().join("\n")])).join("\n\n")
    }

    /// Returns the sentences that explain the intervals.
    pub(super) fn describe_intervals(&self) -> [String; 2] {
        [
            format!(
                "The intervals come from {} paired resamples of the images; they do not cover the variation between training seeds.",
                self.bootstrap.resample_count
            ),
            format!(
                "A difference is resolved if its interval excludes 0 and at least {MIN_IMAGE_COUNT} images have such objects."
            ),
        ]
    }

    /// Returns a section for each candidate after the baseline, and each kind of prediction.
    pub(super) fn list_sections(&self) -> Vec<Section> {
        let mut sections = Vec::new();
        for (index, MetricDifferences { bbox, segm, panoptic }) in (1..).zip(&self.differences) {
            let letter = get_letter(index);
            for (kind, ap) in [("boxes", bbox), ("masks", segm)] {
                sections.extend(ap.iter().map(|ap| Section::from_ap(kind, letter, ap, self.max_detections)));
            }
            sections.extend(panoptic.iter().map(|pq| Section::from_pq(letter, pq)));
        }
        sections
    }

    /// Returns the tables of `section.summary` and of `section.classes`.
    pub(super) fn build_metric_tables(&self, section: &Section) -> [Table; 2] {
        let &Section { kind, letter, class_metric, .. } = section;
        let build_row = |(name, metric): &(String, Difference)| {
            let &Difference { a, b, difference, low, high, image_count } = metric;
            let interval = match low {
                Some(_) => format!("{} to {}", format_change(low), format_change(high)),
                None => format_change(None),
            };
            let verdict = match difference {
                None => "",
                Some(_) if metric.is_resolved() => "yes",
                Some(_) if image_count < MIN_IMAGE_COUNT => "few images",
                Some(_) => "no",
            };
            let (a, b) = (format_percentage(a), format_percentage(b));
            let image_count = format_count(image_count);
            vec![name.clone(), image_count, a, b, format_change(difference), interval, verdict.into()]
        };
        let level = (100.0 * self.bootstrap.confidence) as f32;
        let build_table = |title: String, metrics: &[_]| Table {
            header: vec![
                title,
                "images".into(),
                "A".into(),
                letter.into(),
                format!("{letter} - A"),
                format!("{level}% interval"),
                "resolved".into(),
            ],
            rows: metrics.iter().map(build_row).collect(),
        };
        [
            build_table(kind.into(), &section.summary),
            build_table(format!("{kind}, {class_metric} by class"), &section.classes),
        ]
    }

    /// Returns the keys in which the runs' recipes differ, or `None` with fewer than two runs.
    pub(super) fn build_recipe_table(&self) -> Option<Table> {
        let runs = self.candidates.iter().enumerate().filter_map(|(index, candidate)| {
            Some((get_letter(index).to_string(), candidate.recipe.as_ref()?))
        });
        let (letters, recipes): (Vec<_>, Vec<_>) = runs.unzip();
        let rows = list_differing_values(&recipes).into_iter().map(|(key, values)| {
            let cells = values.into_iter().map(|value| value.map_or("unset".into(), ToString::to_string));
            [key].into_iter().chain(cells).collect()
        });
        let header = ["recipe key".into()].into_iter().chain(letters).collect();
        (recipes.len() > 1).then(|| Table { header, rows: rows.collect() })
    }
}
