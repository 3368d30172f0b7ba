//! Formats [`Scores`] as text and as tables, in percent.

use super::scores::{OperatingPoint, Scores};
use crate::process::console::{format_count, format_percentage, format_table};
use crate::recipe::COCO_DETECTION_CAP;
use detr_data::score::{ApScores, ErrorType, ErrorTypes, PanopticQuality, PqScores};

/// The header and the rows of a table.
type Table = (Vec<String>, Vec<Vec<String>>);

impl Scores {
    /// Formats box AP, box AP50, mask AP and PQ on one line.
    pub fn format_summary(&self) -> String {
        let boxes = self.bbox.iter().flat_map(|boxes| [("AP", boxes.ap), ("AP50", boxes.ap50)]);
        let masks = self.segm.iter().map(|masks| ("mask AP", masks.ap));
        let panoptic = self.panoptic.iter().map(|panoptic| ("PQ", panoptic.all.pq));
        let metrics = boxes.chain(masks).chain(panoptic);
        let format_metric = |(name, value)| format!("{name} {}", format_percentage(value));
        metrics.map(format_metric).collect::<Vec<_>>().join("  ")
    }

    /// Formats all tables for the terminal: the per-class table first, and the primary metric last.
    pub fn format_tables(&self) -> String {
        let tables = self.build_class_table().into_iter().chain(self.build_summary_tables());
        let format = |(header, rows): Table| {
            format_table(&Vec::from_iter(header.iter().map(String::as_str)), rows)
        };
        tables.map(format).collect::<Vec<_>>().join("\n\n")
    }

    /// Returns the tables of the metrics that are aggregated over all classes.
    pub fn build_summary_tables(&self) -> Vec<Table> {
        let tables = [
            self.build_layer_table(),
            self.build_error_table(),
            self.build_threshold_table(),
            self.build_ap_table(),
            self.build_pq_table(),
        ];
        tables.into_iter().flatten().collect()
    }

    fn build_threshold_table(&self) -> Option<Table> {
        let OperatingPoint { threshold, precision, recall, f1, .. } = self.at_threshold?;
        let row = build_row(&format_threshold_name(threshold), [precision, recall, f1].map(Some));
        Some((build_header(&["", "precision", "recall", "F1"]), vec![row]))
    }

    /// Returns the metrics of the boxes and the masks, with and without NMS, each with its row name.
    fn list_ap_scores(&self) -> Vec<(String, &ApScores)> {
        let suffix = self.nms.map_or(String::new(), |iou| format!(", NMS at {iou}"));
        let named_scores = [
            (format!("boxes{suffix}"), &self.bbox),
            ("boxes, no NMS".into(), &self.bbox_without_nms),
            (format!("masks{suffix}"), &self.segm),
            ("masks, no NMS".into(), &self.segm_without_nms),
        ];
        named_scores
            .into_iter()
            .filter_map(|(name, scores)| Some((name, scores.as_ref()?)))
            .collect()
    }

    /// Returns the AP50 gain and the count of each error type, for each row of the other tables.
    fn build_error_table(&self) -> Option<Table> {
        let layers = (1..).zip(&self.layers).filter_map(|(layer_number, layer): (usize, _)| {
            let scores = layer.bbox_without_nms.as_ref().or(layer.bbox.as_ref())?;
            let suffix = if self.nms.is_some() { ", no NMS" } else { "" };
            Some((format!("decoder layer {layer_number}{suffix}"), scores.errors?))
        });
        let at_threshold = self
            .at_threshold
            .and_then(|point| Some((format_threshold_name(point.threshold), point.errors?)));
        let ap_scores = self.list_ap_scores().into_iter();
        let ap_scores = ap_scores.filter_map(|(name, scores)| Some((name, scores.errors?)));
        let build_error_row = |(name, errors): (String, ErrorTypes)| {
            let cells = errors.iter().map(|(_, metrics)| {
                let gain = format_percentage(Some(metrics.ap50_gain));
                format!("{gain} ({})", format_count(metrics.count as usize))
            });
            [name].into_iter().chain(cells).collect()
        };
        let rows: Vec<_> =
            layers.chain(at_threshold).chain(ap_scores).map(build_error_row).collect();
        let header = [&["AP50 gain (errors)"][..], &ErrorType::ALL.map(ErrorType::as_str)].concat();
        (!rows.is_empty()).then_some((build_header(&header), rows))
    }

    fn build_ap_table(&self) -> Option<Table> {
        let build_ap_row = |(name, scores): (String, &ApScores)| {
            let &ApScores { ap, ap50, ap75, ap_small, ap_medium, ap_large, .. } = scores;
            let &ApScores { ar1, ar10, ar100, ar_small, ar_medium, ar_large, .. } = scores;
            let precisions = [ap, ap50, ap75, ap_small, ap_medium, ap_large];
            let recalls = [ar1, ar10, ar100, ar_small, ar_medium, ar_large];
            let ece = scores.calibration.as_ref().map(|calibration| calibration.ece);
            build_row(&name, precisions.into_iter().chain(recalls).chain([ece]))
        };
        let rows: Vec<_> = self.list_ap_scores().into_iter().map(build_ap_row).collect();
        let ar_at_cap = format!("AR{}", self.max_detections.unwrap_or(COCO_DETECTION_CAP));
        let header = &[
            "", "AP", "AP50", "AP75", "APS", "APM", "APL", "AR1", "AR10", &ar_at_cap, "ARS", "ARM",
            "ARL", "ECE",
        ];
        (!rows.is_empty()).then_some((build_header(header), rows))
    }

    fn build_pq_table(&self) -> Option<Table> {
        let PqScores { all, things, stuff, .. } = self.panoptic.as_ref()?;
        let rows = [("all", all), ("things", things), ("stuff", stuff)]
            .map(|(name, quality)| build_pq_row(name, quality));
        let title = self
            .panoptic_threshold
            .map_or(String::new(), |threshold| format!("score > {threshold}"));
        Some((build_header(&[&title, "PQ", "SQ", "RQ"]), rows.into()))
    }

    fn build_class_table(&self) -> Option<Table> {
        if let Some(panoptic) = &self.panoptic {
            let classes = panoptic.classes.iter().filter(|class| class.quality.pq.is_some());
            let rows = classes.map(|class| build_pq_row(&class.label, &class.quality));
            return Some((build_header(&["class", "PQ", "SQ", "RQ"]), rows.collect()));
        }
        let (scores, header) = match &self.segm {
            Some(masks) => (masks, ["class", "mask AP", "mask AP50"]),
            None => (self.bbox.as_ref()?, ["class", "AP", "AP50"]),
        };
        let classes = scores.classes.iter().filter(|class| class.ap.is_some());
        let rows = classes.map(|class| build_row(&class.label, [class.ap, class.ap50]));
        Some((build_header(&header), rows.collect()))
    }

    fn build_layer_table(&self) -> Option<Table> {
        let has_nms = self.layers.first()?.bbox_without_nms.is_some();
        let rows = (1..).zip(&self.layers).map(|(layer_number, layer): (usize, _)| {
            let scores = layer.bbox_without_nms.iter().chain(&layer.bbox);
            build_row(&layer_number.to_string(), scores.flat_map(|scores| [scores.ap, scores.ap50]))
        });
        let header = &["decoder layer", "AP", "AP50", "AP with NMS", "AP50 with NMS"];
        Some((build_header(&header[..if has_nms { 5 } else { 3 }]), rows.collect()))
    }
}

fn format_threshold_name(threshold: f32) -> String {
    format!("boxes, score >= {threshold}")
}

fn build_header(column_names: &[&str]) -> Vec<String> {
    column_names.iter().map(|&name| name.into()).collect()
}

fn build_row(name: &str, metrics: impl IntoIterator<Item = Option<f64>>) -> Vec<String> {
    [name.to_owned()].into_iter().chain(metrics.into_iter().map(format_percentage)).collect()
}

fn build_pq_row(name: &str, &PanopticQuality { pq, sq, rq }: &PanopticQuality) -> Vec<String> {
    build_row(name, [pq, sq, rq])
}
