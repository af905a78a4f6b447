//! The manual's commands run, and its links lead somewhere.

#[path = "cli/program.rs"]
mod program;

use std::path::{Path, PathBuf};

fn pages() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let docs = root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths =
        docs.filter(|path| path.extension().is_some_and(|end| end == "md")).chain([root.join("README.md")]);
    paths.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

/// Commands that need hardware, a server or the user's own files stand in `console` blocks instead.
#[test]
fn the_commands_in_sh_blocks_succeed() {
    let mut commands = 0;
    for (_, text) in pages() {
        let text = text.replace("\\\n", " ");
        let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
        for line in blocks.flat_map(str::lines).filter_map(|line| line.strip_prefix("ascend-sfa ")) {
            // At a real model's shapes these take minutes under qemu, and the native run covers them.
            if program::spawn::emulated() && (line.starts_with("demo") || line.starts_with("bench")) {
                eprintln!("not run under an emulator: {line}");
                continue;
            }
            assert!(!program::run(line.split(" #").next().unwrap()).success().is_empty(), "{line}");
            commands += 1;
        }
    }
    assert!(commands >= 4);
}

/// As GitHub makes it: in lower case, with hyphens for spaces, and without other punctuation.
fn anchor_of_heading(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    Some(title.chars().filter(|&c| c.is_alphanumeric() || c == '-' || c == '_').collect())
}

#[test]
fn links_lead_to_files_and_headings() {
    for (page, text) in pages() {
        let targets = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let path = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            assert!(path.exists(), "{page:?} links to {target}");
            if !anchor.is_empty() {
                let linked = std::fs::read_to_string(path).unwrap();
                let mut anchors = linked.lines().filter_map(anchor_of_heading);
                assert!(anchors.any(|found| found == anchor), "{page:?} links to {target}");
            }
        }
    }
}
