//! The parts of a Markdown page that tests check.

use crate::workspace::{list_files, read_file, resolve_path};
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd, TextMergeStream};
use std::path::{Path, PathBuf};

#[derive(Default)]
pub struct Page {
    pub path: PathBuf,
    /// The anchor of each heading, as GitHub derives it.
    pub anchors: Vec<String>,
    pub code_blocks: Vec<CodeBlock>,
    pub code_spans: Vec<String>,
    pub links: Vec<Link>,
    pub table_rows: Vec<TableRow>,
}

pub struct CodeBlock {
    pub language: String,
    pub text: String,
}

pub struct Link {
    pub destination: String,
    /// The code span that the link's text starts with, if any.
    pub code: Option<String>,
}

pub struct TableRow {
    /// The anchor of the heading above the table.
    pub section: String,
    /// The code spans of each column.
    pub columns: Vec<Vec<String>>,
}

impl Page {
    pub fn read(path: &Path) -> Self {
        let mut page = Self { path: path.into(), ..Self::default() };
        let text = read_file(path);
        let parser = Parser::new_ext(&text, Options::ENABLE_TABLES);
        let events: Vec<_> = TextMergeStream::new(parser).collect();
        for (index, event) in events.iter().enumerate() {
            let get_contents =
                |end| events[index + 1..].split(|event| *event == Event::End(end)).next().unwrap();
            match event {
                Event::Code(code) => page.code_spans.push(code.to_string()),
                Event::Start(tag @ Tag::Heading { .. }) => {
                    page.anchors.push(to_anchor(&join_text(get_contents(tag.to_end()))));
                }
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))) => {
                    page.code_blocks.push(CodeBlock {
                        language: info.split(',').next().unwrap().into(),
                        text: join_text(get_contents(TagEnd::CodeBlock)),
                    });
                }
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    let code = get_code(&events[index + 1]);
                    page.links.push(Link { destination: dest_url.to_string(), code });
                }
                Event::Start(Tag::TableRow) => page.table_rows.push(TableRow {
                    section: page.anchors.last().cloned().unwrap_or_default(),
                    columns: get_contents(TagEnd::TableRow)
                        .split_inclusive(|event| *event == Event::End(TagEnd::TableCell))
                        .map(|column| column.iter().filter_map(get_code).collect())
                        .collect(),
                }),
                _ => {}
            }
        }
        page
    }

    /// Reads the README, the changelog, `docs/` and the pages of `experiments/`.
    pub fn read_all() -> Vec<Self> {
        let nested = ["docs", "experiments"].map(|name| list_files(&resolve_path(name), "md"));
        let paths = ["README.md", "CHANGELOG.md"].map(resolve_path).into_iter();
        paths.chain(nested.concat()).map(|path| Self::read(&path)).collect()
    }

    pub fn list_code_blocks(&self, language: &str) -> Vec<&str> {
        let blocks = self.code_blocks.iter().filter(|block| block.language == language);
        blocks.map(|block| block.text.as_str()).collect()
    }
}

fn get_code(event: &Event) -> Option<String> {
    if let Event::Code(code) = event { Some(code.to_string()) } else { None }
}

fn join_text(events: &[Event]) -> String {
    let texts = events.iter().filter_map(|event| match event {
        Event::Text(text) | Event::Code(text) => Some(text.as_ref()),
        _ => None,
    });
    texts.collect()
}

fn to_anchor(heading: &str) -> String {
    let anchor = heading.to_lowercase().replace(' ', "-");
    anchor.replace(|character: char| !character.is_alphanumeric() && !"-_".contains(character), "")
}
