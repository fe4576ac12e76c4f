//! The device options that `run`, `bench` and `check` share.

use std::fmt;
use std::num::NonZeroUsize;

use wgtensor::{Device, DeviceBuilder};

#[derive(clap::Args)]
pub struct DeviceOptions {
    /// How many threads the CPU uses [default: every core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Let F32 products, convolutions and attention round their inputs to TF32, where that is faster
    #[arg(long)]
    tf32: bool,
    /// The same, to BF16 or TF32
    #[arg(long)]
    bf16: bool,
}

impl DeviceOptions {
    pub fn builder(&self) -> DeviceBuilder {
        let builder = Device::builder().tf32(self.tf32).bf16(self.bf16);
        self.threads.into_iter().fold(builder, |builder, count| builder.threads(count.get()))
    }

    pub fn precision(&self) -> Precision {
        match (self.bf16, self.tf32) {
            (true, _) => Precision::Bf16,
            (false, true) => Precision::Tf32,
            (false, false) => Precision::F32,
        }
    }
}

/// The coarsest format to which a device may round the inputs of an F32 product, convolution or attention.
#[derive(Clone, Copy, PartialEq)]
pub enum Precision {
    F32,
    Tf32,
    Bf16,
}

impl Precision {
    /// The most that an input may change by, as a fraction of it. Tensor cores may truncate, so this is a whole ulp.
    pub fn input_error(self) -> f64 {
        match self {
            Self::F32 => 0.0,
            Self::Tf32 => 1.0 / 1024.0,
            Self::Bf16 => 1.0 / 128.0,
        }
    }

    /// The sentence that a report needs beside its figures, if they are not those of plain F32.
    pub fn remark(self) -> Option<String> {
        (self != Self::F32)
            .then(|| format!("With --{self}, F32 products, convolutions and attention may round their inputs."))
    }
}

/// The value of `precision` in JSON, which for a reduced precision is also the name of its flag.
impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::Tf32 => "tf32",
            Self::Bf16 => "bf16",
        })
    }
}
