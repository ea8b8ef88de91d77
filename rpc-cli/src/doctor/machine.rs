//! Findings about this process's limits, memory and cores.

use super::{Finding, list, names, read};
use crate::units::Size;
use coverb::{Device, Pool};
use rustix::process::{Resource, getrlimit};

pub fn findings(devices: &[Device]) -> Vec<Finding> {
    let cores = field(&read("/proc/self/status"), "Cpus_allowed_list");
    let mut findings =
        vec![locked_memory(), descriptors(), huge_pages(), usable_cores(&cores), nodes()];
    findings.extend(devices.iter().filter_map(|device| locality(device, &cores)));
    findings
}

/// The value on the line `name: value`.
fn field(text: &str, name: &str) -> String {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap_or_default().trim().to_owned()
}

/// The numbers in a list such as `0-3,8`.
fn members(list: &str) -> impl Iterator<Item = usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    list.split(',').filter_map(range).flatten()
}

fn locked_memory() -> Finding {
    let finding = |detail: &str| Finding::ok("locked memory", detail);
    let Some(limit) = getrlimit(Resource::Memlock).current else { return finding("unlimited") };
    let shown = Size(limit as f64);
    if coverb_core::locked_memory_limit().is_none() {
        return finding(&format!("{shown}, from which this user is exempt"));
    }
    let fix = [
        "echo \"$USER - memlock unlimited\" | sudo tee /etc/security/limits.d/rdma.conf   # then log in again",
        "sudo systemctl edit SERVICE   # for a service: add LimitMEMLOCK=infinity",
        "docker run --ulimit memlock=-1 ...   # for a container",
    ];
    let is_low = limit < Pool::default().stats().limit_bytes as u64;
    finding(&format!("{shown}; RDMA's queues, buffers and regions all count against it"))
        .warn_if(is_low, &fix)
}

fn descriptors() -> Finding {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    Finding::ok("open files", format!("{limit}; each connection takes a few"))
        .warn_if(limit < 4096, &["ulimit -n \"$(ulimit -Hn)\""])
}

fn huge_pages() -> Finding {
    const SETTING: &str = "/sys/kernel/mm/transparent_hugepage/enabled";
    let free: u64 = field(&read("/proc/meminfo"), "HugePages_Free").parse().unwrap_or(0);
    let setting = read(SETTING);
    let transparent = setting.split(['[', ']']).nth(1).unwrap_or("never");
    let fix = match setting.is_empty() {
        true => "sudo sysctl vm.nr_hugepages=128".into(),
        false => format!("echo madvise | sudo tee {SETTING}"),
    };
    Finding::ok("huge pages", format!("{free} reserved and free; transparent: {transparent}"))
        .warn_if(free == 0 && transparent == "never", &[&fix])
}

fn usable_cores(cores: &str) -> Finding {
    let count = std::thread::available_parallelism().map_or(1, usize::from);
    let online = read("/sys/devices/system/cpu/online");
    let fix = match online == cores {
        true => {
            "coverb serve ADDR --poll sleep   # spinning would keep the peer off the core".into()
        }
        false => format!("taskset -c {online} COMMAND"),
    };
    Finding::ok("cores", format!("{cores}, of which {count} at once")).warn_if(count < 2, &[&fix])
}

fn nodes() -> Finding {
    let nodes = names("/sys/devices/system/node").into_iter().filter_map(|name| {
        let number: usize = name.strip_prefix("node")?.parse().ok()?;
        Some(format!(
            "node {number} has cores {}",
            read(format!("/sys/devices/system/node/{name}/cpulist"))
        ))
    });
    Finding::ok("NUMA nodes", list(nodes))
}

/// For a device that is on one node: whether this process may run there.
fn locality(device: &Device, cores: &str) -> Option<Finding> {
    let sysfs = format!("/sys/class/infiniband/{}/device", device.name);
    let node: usize = read(format!("{sysfs}/numa_node")).parse().ok()?;
    let near = read(format!("{sysfs}/local_cpulist"));
    let is_far = !members(&near).any(|core| members(cores).any(|usable| usable == core));
    let detail = format!("on node {node}; choose --cores from {near}");
    let fix = format!("numactl --cpunodebind={node} --membind={node} COMMAND");
    Some(Finding::ok(format!("{} NUMA", device.name), detail).warn_if(is_far, &[&fix]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn core_lists_are_read_as_the_kernel_writes_them() {
        let cores =
            field("Name:\tx\nCpus_allowed:\t107\nCpus_allowed_list:\t0-2,8\n", "Cpus_allowed_list");
        assert_eq!(Vec::from_iter(members(&cores)), [0, 1, 2, 8]);
        assert_eq!(members("").count(), 0);
    }
}
