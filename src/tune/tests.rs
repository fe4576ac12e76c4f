//! Holds the tuning table to its workloads.

use super::workload::{Expected, Inputs};
use crate::op::CooperativeMatrices;
use crate::op::tuning::{Class, ColumnSpec, Features, Tuning};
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
