//! Holds the tuning table to its workloads and to the manual.

use std::collections::{BTreeMap, BTreeSet};

use super::workload::{Expected, Inputs};
use crate::op::CooperativeMatrices;
use crate::op::tuning::{Class, ColumnSpec, Features, ShapeClass, Tuning};
use crate::tests::test_device::TestDevice;
use crate::{DType, Device, Result, Tensor};

const MATRICES: Option<CooperativeMatrices> = Some(CooperativeMatrices::of_halves(16));

fn row(class: Class) -> Tuning {
    Tuning::of(class, Features { subgroup: 32, f16: true, matrices: MATRICES }, "").unwrap()
}

/// Asserts that for each column, some candidate launches something else than the default does on one of its workloads.
fn assert_workloads_reach(device: &Device, columns: &[ColumnSpec]) {
    let default = device.limits().tuning;
    let is_reached = |column: &ColumnSpec| {
        assert!(column.candidates.contains(&column.value), "the default of {} is no candidate", column.name);
        column.workloads.iter().any(|&workload| {
            let inputs = Inputs::unwritten(workload, device).unwrap();
            let footprint = |row| inputs.dry_run(device, row).unwrap().footprint();
            let mut rows = column.candidates.iter().map(|value| default.with(&format!("{}={value}", column.name)));
            rows.any(|row| footprint(row.unwrap()) != footprint(default))
        })
    };
    let unreached = Vec::from_iter(columns.iter().filter(|column| !is_reached(column)).map(|column| column.name));
    assert!(unreached.is_empty(), "give {unreached:?} workloads that they change");
}

#[test]
fn each_column_of_the_shaders_changes_what_its_workloads_launch() {
    let tuning = row(Class::Discrete);
    let device = TestDevice::idle().limits(|limits| {
        (limits.tuning, limits.matrices, limits.subgroup, limits.workgroup_bytes) = (tuning, MATRICES, 32, 48 << 10);
    });
    assert_workloads_reach(&device.open(), &tuning.columns());
}

#[cfg(feature = "cuda")]
#[test]
fn each_column_of_cuda_changes_what_its_workloads_launch_even_with_cublas() {
    crate::backend::cuda::mock::with_mock(true, &[("MOCK_DEVICES", "cc=9.0,sms=132")], || {
        let mut columns = row(Class::Cuda).columns();
        columns.retain(|column| column.name.starts_with("cuda-"));
        assert_workloads_reach(&Device::builder().cublas(true).open("cuda:0")?, &columns);
        Ok(())
    });
}

#[test]
fn each_form_of_a_workload_is_cheaper_and_its_corner_is_right() -> Result<()> {
    let cpu = Device::cpu();
    let mut checked = Vec::new();
    for &(task, _) in row(Class::Cuda).columns().iter().flat_map(|column| column.workloads) {
        let forms = Vec::from_iter(std::iter::successors(Some(task), |task| task.halved()));
        assert!(forms.windows(2).all(|pair| pair[1].work() < pair[0].work()), "{forms:?}");
        if !checked.contains(&std::mem::discriminant(&task)) {
            checked.push(std::mem::discriminant(&task));
            let workload = (forms[forms.len() - 1], DType::F32);
            Expected::of(&Inputs::new(workload, &cpu, |seed, shape, _| Tensor::randn(shape, seed as u64, &cpu))?)?;
        }
    }
    Ok(())
}

/// The first two cells of each row of the tables in `page` whose first heading is `heading`, without their backticks.
fn table_rows(page: &str, heading: &str) -> BTreeMap<String, String> {
    let tables = page.split("\n\n").filter(|block| block.starts_with(&format!("| {heading} |")));
    let cells = |row: &str| {
        let mut cells = row.split('|').skip(1).map(|cell| cell.trim().replace('`', ""));
        cells.next().zip(cells.next())
    };
    tables.flat_map(|table| table.lines().skip(2).filter_map(cells)).collect()
}

#[test]
fn the_manual_has_every_column_and_its_candidates() {
    let [shaders, cuda] = [include_str!("../../docs/gpu-kernels.md"), include_str!("../../docs/cuda-kernels.md")]
        .map(|page| page.replace('\r', ""));
    let mut stated = table_rows(&shaders, "Column");
    stated.extend(table_rows(&cuda, "Column"));
    let kernels = Vec::from_iter(table_rows(&shaders, "Kernel").into_keys()).join(", ").replace(" (plain)", "");
    for ColumnSpec { name, value: default, candidates, .. } in row(Class::Cuda).columns() {
        let values = stated.remove(name).unwrap_or_else(|| panic!("the manual lacks the column {name}"));
        if ShapeClass::NAMES.contains(&name) {
            assert_eq!(BTreeSet::from_iter(kernels.split(", ")), candidates.iter().map(String::as_str).collect());
        } else {
            // CUDA has only one row, so its table also shows the defaults, in bold.
            let is_bold = |value: &String| name.starts_with("cuda-") && *value == default;
            let marked =
                candidates.into_iter().map(|value| if is_bold(&value) { format!("**{value}**") } else { value });
            assert_eq!(values, Vec::from_iter(marked).join(", "), "the values of {name}");
        }
    }
    assert!(stated.is_empty(), "the table has no such columns: {stated:?}");
}
