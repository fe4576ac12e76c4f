"""Tests how the `gpu` part handles workers that fail, and how it evaluates its targets."""

import json
import shlex
import subprocess
import sys
import unittest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmark.compare import Reading
from benchmark.gpu import cases, targets
from benchmark.gpu.findings import EAGER, EAGER_ON_CPU, PLUGIN, Card, Findings, Result

TESTS = Path(__file__).resolve().parent


class FailingWorkers(unittest.TestCase):
    def run_part(self, devices: str, *flags: str) -> tuple[int, dict[str, Any]]:
        """Runs `copy`, `matmul` and `gelu`. A mock worker fails only in the second."""
        with TemporaryDirectory() as folder:
            worker = Path(folder, "worker")
            mock = shlex.join([sys.executable, str(TESTS / "mock_worker.py")])
            worker.write_text(f'#!/bin/sh\nexec {mock} "$@"\n')
            worker.chmod(0o755)
            command = [sys.executable, str(TESTS.parent / "run.py"), "gpu", *flags]
            command += [f"--python={sys.executable}", f"--output={folder}"]
            command += [
                f"--worker={worker}",
                "--wgtensor=unused",
                "--libraries=wgtensor",
            ]
            command += [f"--devices={devices}", "--cases=copy,matmul,gelu"]
            done = subprocess.run(
                command,
                cwd=folder,
                capture_output=True,
                text=True,
                timeout=120,
                check=False,
            )
            self.summary = done.stdout.splitlines()[-1]
            self.assertTrue(self.summary.startswith("gpu: "), done.stderr)
            return done.returncode, json.loads(Path(folder, "results.json").read_text())

    def timed(self, report: dict[str, Any], device: str) -> list[str]:
        return [
            result["case"]["name"]
            for result in report["gpu"]
            if any(x["rounds_ms"] for x in result["readings"].get(device, []))
        ]

    def test_a_crash_or_a_hang_costs_one_case_of_one_worker(self) -> None:
        status, report = self.run_part("good,crashes,hangs", "--timeout=3")
        self.assertEqual(status, 1)
        self.assertEqual(self.timed(report, "good"), ["copy", "matmul", "gelu"])
        self.assertEqual(self.timed(report, "crashes"), ["copy", "gelu"])
        self.assertEqual(self.timed(report, "hangs"), ["copy", "gelu"])
        hang, crash = report["failures"]
        self.assertIn("hangs gave no reply in 3 s", hang)
        self.assertIn("crashes ended with status 9", crash)

    def test_a_wrong_result_fails_the_run(self) -> None:
        status, report = self.run_part("good,wrong")
        self.assertEqual((status, report["failures"]), (1, []))
        self.assertIn("3 with no peer to check them; disagreements 1;", self.summary)
        (disagreement,) = report["disagreements"]
        self.assertRegex(disagreement, "^matmul .*: wrong ")

    def test_a_device_that_does_not_open_or_close_fails_the_run(self) -> None:
        status, report = self.run_part("absent,crashes-at-exit")
        self.assertEqual(status, 1)
        self.assertEqual(len(self.timed(report, "crashes-at-exit")), 3)
        opening, closing = report["failures"]
        self.assertIn("there is no such device", opening)
        self.assertIn("exited with status 7", closing)

    def test_the_end_of_the_budget_is_no_failure_and_names_what_is_left(self) -> None:
        _, report = self.run_part("hangs", "--budget=7")
        self.assertEqual(report["failures"], [])
        self.assertRegex(report["left_out"][-1], "^Cases not run: .*matmul, gelu$")

    def test_only_software_adapters_alone_get_small_sizes(self) -> None:
        for devices, side in {"software": 128, "software,good": 8192}.items():
            status, report = self.run_part(devices)
            self.assertEqual(status, 0)
            self.assertEqual(report["gpu"][1]["case"]["shapes"]["x"], [side, side])
        self.assertIn("software: A card is no GPU", report["left_out"])


class Targets(unittest.TestCase):
    def setUp(self) -> None:
        apis = "cuda", "vulkan"
        self.findings = Findings([Card(x, "H100", x, "discrete", None) for x in apis])

    def add(
        self, name: str, library: str, ms: float, way: str = "", error: float = 0
    ) -> None:
        case = next(x for x in cases.in_order(cases.LARGE) if x.name == name)
        result = self.findings.results.setdefault(name, Result(case))
        result.readings.setdefault(library, []).append(Reading(way, [ms], error))

    def verdict(self, work: str) -> tuple[str, float | None]:
        (found,) = (
            x for x in targets.evaluate(self.findings) if x.work.startswith(work)
        )
        return found.verdict, found.measured and round(found.measured, 2)

    def test_matmul_is_judged_by_its_share_of_cublas(self) -> None:
        for library, ms in {EAGER: 20, "cuda": 20, "cuda without cuBLAS": 25}.items():
            self.add("matmul", library, ms)
        self.add("matmul", "vulkan", 1, error=1e-3)
        self.add("matmul-f16", "vulkan", 10)
        self.assertEqual(self.verdict("cuda: matmul, of"), ("met", 1))
        self.assertEqual(self.verdict("cuda: matmul without"), ("MISSED", 0.8))
        self.assertEqual(self.verdict("vulkan: matmul, of"), ("not run", None))
        self.assertEqual(self.verdict("vulkan: matmul-f16"), ("MISSED", 0.73))

    def test_attention_is_judged_by_flash_attention_and_a_plausible_plugin(
        self,
    ) -> None:
        self.add("attention-f16", EAGER, 1, "eager")
        self.add("attention-f16", EAGER, 4, "FlashAttention-2")
        self.add("attention-f16", PLUGIN, 1, "wrong", error=0.3)
        self.add("attention-f16", PLUGIN, 5, "rough", error=0.01)
        self.add("attention-f16", PLUGIN, 50, "right")
        for library in "cuda", "vulkan":
            self.add("attention-f16", library, 3)
        self.assertEqual(self.verdict("cuda: F16 attention"), ("met", 0.75))
        self.assertEqual(self.verdict("vulkan: F16 attention"), ("MISSED", 0.6))

    def test_one_case_can_miss_a_target_but_cannot_meet_it(self) -> None:
        self.add("copy", EAGER, 1)
        self.add("softmax-f16", "cuda", 1.1)
        self.add("softmax-f16", "vulkan", 2)
        self.assertEqual(self.verdict("cuda: memory-bound"), ("not run", None))
        self.assertEqual(self.verdict("vulkan: memory-bound"), ("MISSED", 0.5))

    def test_pytorch_on_the_cpu_decides_nothing(self) -> None:
        self.add("minilm", EAGER_ON_CPU, 1)
        self.add("minilm", "cuda", 9)
        self.assertEqual(
            {x.verdict for x in targets.evaluate(self.findings)}, {"not run"}
        )
