"""TestE2B runs these tests, which use the code interpreter's Python SDK."""

import base64
import os
import unittest

import e2b
from e2b_code_interpreter import Sandbox


class Interpreter(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.sandbox = Sandbox.create(os.environ["TEMPLATE"], envs={"NAME": "outer"}, timeout=1200)
        cls.addClassCleanup(cls.sandbox.kill)

    def install_more_kernels(self):
        self.sandbox.commands.run("python3 -m bash_kernel.install --user")
        self.sandbox.commands.run("/opt/jupyter/bin/deno jupyter --install --force")

    def test_state_output_and_errors(self):
        run = self.sandbox.run_code
        run("x = 41")
        execution = run("import sys; print('out'); print('err', file=sys.stderr); x + 1")
        self.assertEqual(
            (execution.text, execution.logs.stdout[0].strip(), execution.logs.stderr[0].strip()), ("42", "out", "err")
        )
        error = run("1 / 0").error
        self.assertEqual(error.name, "ZeroDivisionError")
        self.assertIn("1 / 0", error.traceback)
        self.assertEqual(run("type(get_ipython()).__name__").text, "ZMQInteractiveShell")

    def test_plots_and_data(self):
        run = self.sandbox.run_code
        plot = run("import matplotlib.pyplot as plt; plt.plot([1, 4, 9]); plt.show()").results[0]
        self.assertEqual(base64.b64decode(plot.png)[:4], b"\x89PNG")
        self.assertEqual([y for _, y in plot.chart.elements[0].points], [1, 4, 9])
        self.assertEqual(run("import pandas; pandas.DataFrame({'a': [1, 2]})").results[0].data, {"a": [1, 2]})
        self.assertEqual(run("{'a': [1]}").results[0].json, {"a": [1]})

    def test_an_image_that_is_shown_or_saved_is_a_result(self):
        code = "import io, PIL.Image; i = PIL.Image.new('RGB', (2, 2)); i.show(); i.save('i.png')"
        results = self.sandbox.run_code(code + "; i.save(io.BytesIO(), 'png')").results
        self.assertEqual([base64.b64decode(result.png)[:4] for result in results], [b"\x89PNG"] * 2)
        self.assertTrue(self.sandbox.files.exists("i.png"))

    def test_variables_last_for_one_cell_in_each_language(self):
        self.install_more_kernels()
        awkward = 'it\'s "$(inner)" `{0}` \\ é\U0001f600'
        for language, code in {
            "python": "import os; print(os.getenv('NAME'), os.getenv('NEW', 'unset'))",
            "bash": 'printf "%s %s\\n" "$NAME" "${NEW-unset}"',
            "js": "console.log(process.env.NAME, process.env.NEW ?? 'unset')",
            "ts": "console.log(process.env.NAME as string, process.env.NEW ?? 'unset')",
        }.items():
            for variables, want in [({"NAME": awkward, "NEW": "new"}, awkward + " new"), ({}, "outer unset")]:
                execution = self.sandbox.run_code(code, language=language, envs=variables)
                self.assertEqual("".join(execution.logs.stdout).strip(), want, (language, execution))

    def test_all_the_output_of_a_javascript_cell_arrives_with_that_cell(self):
        self.install_more_kernels()
        print_lines = "for (let i = 0; i < 2000; i++) console.log(i);"
        lines = [str(i) for i in range(2000)]

        execution = self.sandbox.run_code(print_lines + "6 * 7", language="js")
        self.assertEqual(("".join(execution.logs.stdout).split(), execution.text), (lines, "42"))

        execution = self.sandbox.run_code(print_lines + "throw new RangeError()", language="js", envs={"NEW": "new"})
        self.assertEqual(("".join(execution.logs.stdout).split(), execution.error.name), (lines, "RangeError"))

        execution = self.sandbox.run_code("1 + 1", language="js")
        self.assertEqual((execution.logs.stdout, execution.text), ([], "2"))

    def test_a_javascript_cell_ends_even_if_it_breaks_the_marker_for_the_end_of_its_output(self):
        self.install_more_kernels()
        context = self.sandbox.create_code_context(language="js")
        self.addCleanup(self.sandbox.remove_code_context, context)
        code = "Deno.jupyter.broadcast = async () => {}"
        self.assertIsNone(self.sandbox.run_code(code, context=context).error)

    def test_contexts_are_apart(self):
        context = self.sandbox.create_code_context(cwd="/tmp")
        self.assertEqual(self.sandbox.run_code("import os; y = os.getcwd(); y", context=context).text, "/tmp")
        self.assertEqual(self.sandbox.run_code("y").error.name, "NameError")
        self.sandbox.restart_code_context(context)
        self.assertEqual(self.sandbox.run_code("y", context=context).error.name, "NameError")
        self.sandbox.remove_code_context(context)
        remaining = self.sandbox.list_code_contexts()
        self.assertNotIn(context.id, [listed.id for listed in remaining])
        self.assertEqual(remaining[0].language, "python")
        self.assertIn("javascript", [listed.language for listed in remaining])

    def test_a_timeout_interrupts_the_cell_and_keeps_the_state(self):
        self.sandbox.run_code("import time; z = 1")
        with self.assertRaises(e2b.TimeoutException):
            self.sandbox.run_code("time.sleep(600)", timeout=2)
        self.assertEqual(self.sandbox.run_code("z").text, "1")

    def test_a_cell_that_survives_one_interruption_still_ends(self):
        code = "import time\ntry: time.sleep(600)\nexcept KeyboardInterrupt: time.sleep(600)"
        self.sandbox.run_code("1")
        with self.assertRaises(e2b.TimeoutException):
            self.sandbox.run_code(code, timeout=2)
        self.assertEqual(self.sandbox.run_code("1 + 1").text, "2")

    def test_a_file_with_the_name_of_a_standard_module(self):
        self.sandbox.files.write_files([{"path": f"/tmp/app/{name}.py", "data": "x = 1"} for name in ["queue", "mine"]])
        context = self.sandbox.create_code_context(cwd="/tmp/app")
        self.assertEqual(self.sandbox.run_code("import mine; mine.x", context=context).text, "1")

    def test_a_kernel_that_dies_is_replaced(self):
        self.assertEqual(self.sandbox.run_code("import os; os._exit(1)").error.name, "KernelDied")
        self.assertEqual(self.sandbox.run_code("1 + 1").text, "2")

    def test_a_language_without_a_kernel(self):
        with self.assertRaisesRegex(e2b.SandboxException, "no kernel for r is installed"):
            self.sandbox.run_code("1", language="r")
