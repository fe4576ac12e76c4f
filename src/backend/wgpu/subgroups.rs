//! Measures an adapter's subgroups with a trial launch. The shaders that use subgroups assume more than wgpu promises:
//! that every subgroup is full, that subgroups are numbered in order, and that `subgroup_size` is their true width.

use std::sync::Arc;

use super::Wgpu;
use crate::backend::adapter::Api;
use crate::backend::run_once;
use crate::kernel::{Shader, Source};
use crate::{ErrorKind, Result};

/// The workgroup sizes of the library's shaders that use subgroups. A driver may pick another width for each.
pub(super) const GROUPS: [u32; 2] = [64, 256];

/// What `subgroups.wgsl` writes for one invocation: its number, its subgroup's width, and its count of wrong shuffles.
type Record = [u32; 3];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Subgroups {
    Absent,
    /// The driver does not fill subgroups as the shaders assume, or cannot compile shuffles.
    Irregular,
    /// Subgroups are usable, and no shader gets a narrower one than this.
    Regular(u32),
}

impl Subgroups {
    /// Runs the trial once for each driver device.
    pub fn of(gpu: &Wgpu, api: Api) -> Result<Self> {
        let driver = &gpu.driver;
        if !driver.device.features().contains(wgpu::Features::SUBGROUP) {
            return Ok(Self::Absent);
        }
        if let Some(&known) = driver.subgroups.get() {
            return Ok(known);
        }
        let info = driver.device.adapter_info();
        let found = match GROUPS.into_iter().map(|invocations| launch(gpu, invocations)).collect::<Result<Vec<_>>>() {
            // The device is still usable, since shaders without subgroups may compile.
            Err(fault) if fault.kind() == ErrorKind::Kernel => {
                log::debug!("{fault}");
                Self::Irregular
            }
            workgroups => Self::classify(&workgroups?, (!has_one_width(api, &info)).then_some(info.subgroup_min_size)),
        };
        if found == Self::Irregular {
            log::warn!("the subgroups of {} are {found}", info.name);
        }
        Ok(*driver.subgroups.get_or_init(|| found))
    }

    /// Takes the smallest of the measured widths and of `least_possible`, the driver's own minimum. A driver may give a
    /// shader that needs more registers than the trial a narrower subgroup.
    fn classify(workgroups: &[Vec<Record>], least_possible: Option<u32>) -> Self {
        let widths: Option<Vec<u32>> = workgroups.iter().map(|records| regular_width(records)).collect();
        widths.and_then(|widths| widths.into_iter().chain(least_possible).min()).map_or(Self::Irregular, Self::Regular)
    }

    /// The least width, or 0 if shaders must do without subgroups.
    pub fn width(self) -> u32 {
        if let Self::Regular(width) = self { width } else { 0 }
    }
}

impl std::fmt::Display for Subgroups {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Absent => f.write_str("none"),
            Self::Irregular => f.write_str("not filled in order or not working, so slower shaders run without them"),
            Self::Regular(width) => write!(f, "at least {width} wide, and filled in order"),
        }
    }
}

/// Apple's GPUs have a single width. wgpu cannot query it from Metal, and reports a range of 4 to 64.
pub(super) fn has_one_width(api: Api, info: &wgpu::AdapterInfo) -> bool {
    api == Api::Metal && info.name.starts_with("Apple")
}

pub(super) fn shader(invocations: u32) -> Result<Shader> {
    let text = format!("const GROUP = {invocations}u;\n{}", include_str!("subgroups.wgsl"));
    Shader::parse(Source::new("measure_subgroups", &text))
}

fn launch(gpu: &Wgpu, invocations: u32) -> Result<Vec<Record>> {
    let mut records = vec![Record::default(); invocations as usize];
    run_once(gpu, Arc::new(shader(invocations)?), &[], bytemuck::cast_slice_mut(&mut records))?;
    Ok(records)
}

/// The width of a workgroup's subgroups, provided that they number its invocations 0, 1, 2, .. and shuffle correctly.
fn regular_width(records: &[Record]) -> Option<u32> {
    let &[_, width, _] = records.first()?;
    let mut sorted = records.to_vec();
    sorted.sort_unstable();
    let is_regular = sorted.into_iter().zip(0..).all(|(record, number)| record == [number, width, 0]);
    (is_regular && width.is_power_of_two()).then_some(width)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::variants::library_shaders;

    /// A workgroup whose subgroups have `filled` invocations each, and say that they are `width` wide.
    fn workgroup(filled: u32, width: u32) -> Vec<Record> {
        (0..64).rev().map(|local| [local / filled * width + local % filled, width, 0]).collect()
    }

    #[test]
    fn the_width_is_the_least_of_those_measured_and_that_which_is_possible() {
        let workgroups = [workgroup(64, 64), workgroup(32, 32)];
        assert_eq!(Subgroups::classify(&workgroups, None), Subgroups::Regular(32));
        assert_eq!(Subgroups::classify(&workgroups, Some(8)), Subgroups::Regular(8));
        assert_eq!(Subgroups::classify(&workgroups, Some(64)), Subgroups::Regular(32));
        assert_eq!(Subgroups::classify(&[workgroup(128, 128)], Some(64)), Subgroups::Regular(64));
    }

    #[test]
    fn subgroups_that_are_part_empty_or_shuffle_wrongly_are_not_used() {
        let mut shuffled = workgroup(8, 8);
        shuffled[5][2] = 1;
        for records in [workgroup(16, 32), workgroup(32, 16), shuffled, vec![[0; 3]; 64]] {
            assert_eq!(Subgroups::classify(&[workgroup(8, 8), records], Some(8)), Subgroups::Irregular);
        }
    }

    #[test]
    fn the_trial_has_each_workgroup_size_that_the_library_uses_subgroups_with() {
        let mut shaders = library_shaders();
        shaders.retain(|shader| shader.source.text().contains("subgroupShuffle"));
        let sizes = std::collections::BTreeSet::from_iter(shaders.iter().map(|shader| shader.invocations() as u32));
        assert_eq!(Vec::from_iter(sizes), GROUPS);
    }
}
