//! CPU affinity for the MPI ranks of one machine.

/// Splits the cores that the process `launcher_id` may use into `shard_count` equal shards, and
/// pins the calling thread to the one at `shard_index`. Threads that start later inherit the
/// affinity.
///
/// Nothing changes if there is no such process or shard, or on a system other than Linux.
pub fn pin_to_core_shard(launcher_id: u32, shard_index: usize, shard_count: usize) {
    #[cfg(target_os = "linux")]
    {
        use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};

        let Ok(launcher_id) = i32::try_from(launcher_id) else { return };
        let Ok(allowed) = sched_getaffinity(Pid::from_raw(launcher_id)) else { return };
        let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
        let mut shard = CpuSet::new();
        select_shard(&cores, shard_index, shard_count).iter().for_each(|&core| shard.set(core));
        // The system rejects an empty set, and the previous affinity then remains.
        let _ = sched_setaffinity(None, &shard);
    }
    #[cfg(not(target_os = "linux"))]
    let _ = (launcher_id, shard_index, shard_count);
}

/// With more shards than cores, each shard still gets one core.
#[cfg(target_os = "linux")]
fn select_shard(cores: &[usize], shard_index: usize, shard_count: usize) -> &[usize] {
    if shard_index >= shard_count {
        return &[];
    }
    let [start, end] =
        [shard_index, shard_index + 1].map(|index| index.saturating_mul(cores.len()) / shard_count);
    cores.get(start..end.max(start + 1)).unwrap_or_default()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::select_shard;

    #[test]
    fn shards_partition_the_cores() {
        let shards = [0, 1].map(|index| select_shard(&[2, 3, 6, 7, 9], index, 2));
        assert_eq!(shards, [&[2, 3][..], &[6, 7, 9]]);
    }

    #[test]
    fn each_shard_gets_a_core_when_oversubscribed() {
        assert_eq!([0, 1, 2].map(|index| select_shard(&[4, 5], index, 3)), [[4], [4], [5]]);
    }

    #[test]
    fn out_of_range_shard_is_empty() {
        assert!(select_shard(&[4, 5], 2, 2).is_empty() && select_shard(&[4, 5], 0, 0).is_empty());
    }
}
