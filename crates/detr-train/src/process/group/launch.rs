//! The environment that `mpirun` or `srun` sets for this process, read before MPI is initialised.

use anyhow::{Result, ensure};
use detr_nn::runtime;

/// This process's index among the ranks on its node.
#[derive(Clone, Copy)]
pub struct Launch {
    pub local_rank: usize,
    /// The number of ranks on the node, under Open MPI.
    local_world_size: Option<usize>,
}

fn read_environment_integer(variable: &str) -> Option<usize> {
    std::env::var(variable).ok()?.parse().ok()
}

impl Launch {
    /// Returns `None` if no launcher started the process.
    pub fn detect() -> Option<Self> {
        if let Some(local_rank) = read_environment_integer("OMPI_COMM_WORLD_LOCAL_RANK") {
            return Some(Self {
                local_rank,
                local_world_size: read_environment_integer("OMPI_COMM_WORLD_LOCAL_SIZE")
                    .filter(|&ranks| ranks > local_rank),
            });
        }
        read_environment_integer("SLURM_STEP_NUM_TASKS")
            .filter(|&tasks| tasks > 1)
            .and(read_environment_integer("SLURM_LOCALID"))
            .map(|local_rank| Self { local_rank, local_world_size: None })
    }

    /// Returns whether there are other ranks, so that training needs MPI.
    pub fn has_other_ranks(self) -> bool {
        read_environment_integer("OMPI_COMM_WORLD_SIZE").is_none_or(|ranks| ranks > 1)
    }

    /// Binds this rank to its subset of the cores. Returns a thread count if the affinity mask does not imply one.
    ///
    /// Open MPI pins a rank to one core unless told otherwise. The launcher's affinity mask
    /// is what the user or the scheduler granted. Slurm's own binding already divides the cores evenly.
    pub fn set_core_affinity(self) -> Option<usize> {
        let Some(local_world_size) = self.local_world_size else {
            return read_environment_integer("SLURM_CPUS_PER_TASK");
        };
        let binding_policies =
            ["OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"]
                .map(std::env::var);
        if binding_policies.iter().flatten().all(|policy| policy == "none") {
            find_launcher_process_id().inspect(|&launcher| {
                runtime::pin_to_core_shard(launcher, self.local_rank, local_world_size)
            });
        }
        None
    }
}

/// Rejects a launch whose tasks have not all joined MPI. Each would train a model of its own.
pub fn check_rank_count(world_size: usize) -> Result<()> {
    let task_count = read_environment_integer("OMPI_COMM_WORLD_SIZE")
        .or_else(|| read_environment_integer("SLURM_STEP_NUM_TASKS"))
        .unwrap_or(world_size);
    ensure!(
        task_count == world_size,
        "the launcher started {task_count} tasks, but MPI's world has {world_size}; start them with `srun --mpi=pmix` or `mpirun`"
    );
    Ok(())
}

/// Returns the nearest ancestor process that is not itself part of a rank, as a wrapper script or cargo would be.
fn find_launcher_process_id() -> Option<u32> {
    let read_parent_id = |process: &str| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse::<u32>().ok()
    };
    let belongs_to_rank = |process: &u32| {
        let environment = std::fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
        environment
            .split(|&byte| byte == 0)
            .any(|variable| variable.starts_with(b"OMPI_COMM_WORLD_LOCAL_RANK="))
    };
    std::iter::successors(read_parent_id("self"), |process| read_parent_id(&process.to_string()))
        .find(|process| !belongs_to_rank(process))
}
