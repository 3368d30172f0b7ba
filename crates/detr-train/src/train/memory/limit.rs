//! How much memory this process may use, as Linux reports it.

use std::fs::read_to_string;
use std::path::Path;

/// Returns the smallest of the free memory and swap, the cgroup's limit and the process's resource limits,
/// in bytes. It is infinite where none of them can be read.
pub fn read_memory_limit() -> f64 {
    let available = read_kibibytes("/proc/meminfo", "MemAvailable:").map(|available| {
        let other_sizes = [read_kibibytes("/proc/meminfo", "SwapFree:"), read_resident_bytes()];
        available + other_sizes.into_iter().flatten().sum::<f64>()
    });
    let resource_limits = ["Max address space", "Max data size"]
        .map(|key| read_number(Path::new("/proc/self/limits"), key));
    resource_limits
        .into_iter()
        .chain([available])
        .flatten()
        .chain(read_cgroup_limits())
        .fold(f64::INFINITY, f64::min)
}

/// Returns the process's resident set size.
pub fn read_resident_bytes() -> Option<f64> {
    read_kibibytes("/proc/self/status", "VmRSS:")
}

/// Reads the field `key`, which is in KiB, and returns it in bytes.
fn read_kibibytes(path: &str, key: &str) -> Option<f64> {
    Some(1024.0 * read_number(Path::new(path), key)?)
}

/// Returns the memory limits of this process's cgroup and of its ancestors, in versions 1 and 2.
fn read_cgroup_limits() -> Vec<f64> {
    let mut limits = Vec::new();
    for line in read_to_string("/proc/self/cgroup").unwrap_or_default().lines() {
        let (root, file_name, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        limits.extend(
            groups
                .filter_map(|group| read_number(&Path::new(root).join(group).join(file_name), "")),
        );
    }
    limits
}

/// Returns the number after `key` on the first line that starts with it. `max` and `unlimited` give `None`.
fn read_number(path: &Path, key: &str) -> Option<f64> {
    let text = read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}
