// TestDashboard runs this file. Its tests share one sandbox and one tab, and run in order.

const assert = require("node:assert/strict");
const { spawn } = require("node:child_process");
const { once } = require("node:events");
const http = require("node:http");
const { after, afterEach, before, test } = require("node:test");
const harness = require("./harness");

const { checkLayout, eventually, finishTask, inGuest, onHost, showTask, vivarium } = harness;

let server, browser, page, problems;

before(async () => {
  server = await harness.startServer();
  browser = await harness.startBrowser();
  ({ page, problems } = await harness.signIn(browser, server));
});

afterEach(() => assert.deepEqual(problems.splice(0), []));

after(async () => {
  await browser.close();
  await server.stop();
});

async function see(text, within = page) {
  await within.getByText(text).first().waitFor().catch(async () => {
    assert.fail(`the page lacks ${text}:\n${await page.locator("body").innerText()}`);
  });
}

const press = (name, within = page) => within.getByRole("button", { name, exact: true }).first().click();
const follow = (name, within = page) => within.getByRole("link", { name }).first().click();
const titleStartsWith = (start) => eventually(`the title is ${start}`, async () => (await page.title()).startsWith(start));

async function visit(path) {
  await page.goto(server.origin + path);
  await page.locator(".sidebar").waitFor();
}

async function emptyInbox() {
  await visit("/");
  await press("Dismiss all");
  await see("You are up to date");
}

test("empty pages say what to do first", async () => {
  assert.equal(page.url(), `${server.origin}/`, "the token stays in the address bar");
  await see("You are up to date");
  await checkLayout(page);
  await follow("Tasks");
  await see("There are no tasks yet");
  await follow("Usage");
  await see("Nothing was used in this period");
  await visit("/tasks/nosuchtask");
  await see('There is no task "nosuchtask"');
});

test("a sandbox starts only once its grants are approved", async () => {
  await visit("/sandboxes");
  await press("Start");
  await see("vivarium trust");
  await checkLayout(page);
  vivarium("trust");
  await press("Start");
  await page.locator(".badge.running").waitFor();
});

test("a task is added, answered, commented on and landed, by keyboard where it counts", async () => {
  await visit("/tasks");
  await page.getByLabel("claude").uncheck();
  await page.getByLabel("sh", { exact: true }).check();
  await page.getByLabel("New task").fill("echo thinking\nvivarium-ask 'Which name?' >name.py\necho 'x = 1' >>name.py");
  await page.keyboard.press("Control+Enter");
  await titleStartsWith("(1) Tasks");
  await checkLayout(page);

  await follow("Inbox");
  await see("Which name?");
  await checkLayout(page);
  await page.getByLabel("Your answer").focus();
  await page.keyboard.type("import walrus");
  await page.keyboard.press("Tab");
  await page.keyboard.press("Enter");
  await follow("Review changes");
  await page.locator(".row.add .keyword", { hasText: "import" }).waitFor();
  const id = page.url().split("/").at(-2);

  await page.getByLabel("Comment on line 1").focus();
  await page.keyboard.press("ArrowDown");
  await page.keyboard.press("Enter");
  await page.keyboard.type("Make it two");
  await page.reload();
  assert.equal(await page.getByLabel("Your comment on line 2").inputValue(), "Make it two");
  await checkLayout(page);
  await page.getByLabel("Follow-up prompt").fill("sed -i s/1/2/ name.py; exit");
  await press("Continue");
  await eventually("the follow-up has ended", async () => (await page.locator(".ending").count()) === 2);
  assert.match(showTask(id).follow_ups[0], /name\.py:2\n> x = 1\nMake it two$/);
  await checkLayout(page);

  await follow("Changes");
  await see("x = 2");
  await press("Land");
  await page.locator(".badge.landed").waitFor();
  assert.equal(onHost("cat name.py"), "import walrus\nx = 2");
  await titleStartsWith("echo thinking");
});

test("a transcript is live, and a task can be cancelled and retried", async () => {
  const id = vivarium("task", "add", "-a", "sh", "for i in $(seq 600); do echo tick $i; sleep 0.5; done");
  await visit(`/tasks/${id}`);
  await see("tick 1");
  const shown = (await page.locator("#turns").innerText()).match(/tick \d+/g).length;
  await see(`tick ${shown + 2}`);
  await press("Cancel task");
  await page.locator(".badge.cancelled").waitFor();
  await press("Retry");
  await eventually("the task runs again", () => showTask(id).runs === 2);
  vivarium("task", "cancel", id);
});

test("the real Claude Code's tool calls are folded, and its cost is plotted", async () => {
  const id = vivarium("task", "add", "-a", "claude", "Count the walruses");
  await visit(`/tasks/${id}`);
  await see("All is done.");
  const output = page.locator(".call pre", { hasText: /^7 walruses$/ });
  assert(!(await output.isVisible()));
  await page.locator(".call summary").click();
  await output.waitFor();
  await page.locator(".ending").waitFor();
  await see(/cost \$0\.\d+/);
  assert(await output.isVisible(), "an update has folded the call again");
  await checkLayout(page);

  await follow("Usage");
  await page.getByRole("img", { name: /^Tokens by day/ }).locator("rect").first().waitFor();
  await follow("By model");
  await page.locator(".legend", { hasText: /claude-\w+/ }).first().waitFor();
  await checkLayout(page);
  await emptyInbox();
});

test("a failed action says why, and keeps what the user has typed", async () => {
  await visit("/tasks");
  await page.getByLabel("New task").fill("Keep these words");
  await page.getByLabel("sh", { exact: true }).check();
  await page.getByLabel("Attempts").fill("1");
  await press("Add task");
  await see("1 attempts are too few for 2 agents");
  await finishTask("true");
  await titleStartsWith("(1)");
  assert.equal(await page.getByLabel("New task").inputValue(), "Keep these words");

  const id = vivarium("task", "add", "-a", "sh", "vivarium-ask 'Still there?'");
  await visit("/");
  await page.getByLabel("Your answer").fill("Too late");
  vivarium("task", "cancel", id);
  await titleStartsWith("(1)");
  await press("Answer");
  await see("has no open question");
  assert.equal(await page.getByLabel("Your answer").inputValue(), "Too late");
  await emptyInbox();
});

test("attempts stand side by side, and each refusal to land needs its own override", async () => {
  const flags = ["--attempts", "2", "--verify", "echo checked it; false"];
  const ids = vivarium("task", "add", "-a", "sh", ...flags, "echo $VIVARIUM_TASK >.envrc; exit").split("\n");
  await eventually("both have finished", () => ids.every((id) => showTask(id).finished));
  await visit(`/tasks/${ids[0]}/verification`);
  await page.locator("pre", { hasText: /^checked it/ }).waitFor();
  await checkLayout(page);
  await follow("Attempts");
  const [first, second] = ids.map((id) => page.locator(`#attempt-${id}`));
  assert.equal((await first.boundingBox()).y, (await second.boundingBox()).y);
  await checkLayout(page);

  await press("Land", second);
  await press("Land it anyway", second);
  await see("could run on the host", second);
  assert.equal(onHost("test -e .envrc || echo absent"), "absent");
  await press("Land those files too", second);
  await second.locator(".badge.landed").waitFor();
  assert.equal(onHost("cat .envrc"), ids[1]);

  // The commits on the attempts' branches are flagged. The commit that the user has landed is not.
  await visit("/");
  for (const id of ids) {
    const commit = page.locator(`article[id$="${showTask(id).commit}"]`);
    await press("Mark as reviewed", commit);
    await commit.waitFor({ state: "detached" });
  }
  await emptyInbox();
});

test("only the commit that the page has shown can land", async () => {
  const id = await finishTask("echo first >moved");
  await visit(`/tasks/${id}/changes`);
  await page.locator(".row", { hasText: "first" }).waitFor();
  vivarium("task", "continue", id, "echo second >moved");
  vivarium("task", "wait", id);
  await see("This has changed since it was shown", page.locator("#changes"));
  assert.equal(await page.locator(".row", { hasText: "second" }).count(), 0);
  await press("Land");
  await page.getByRole("alert").getByText("has changed since it was shown").waitFor();
  await press("Show the new version");
  await page.locator(".row", { hasText: "second" }).waitFor();
  await press("Land");
  await page.locator(".badge.landed").waitFor();
  assert.equal(onHost("cat moved"), "second");
});

test("only the version of a held file that the page has shown is accepted", async () => {
  await visit("/");
  inGuest("echo harmless >.envrc; mkdir .vscode; seq 400 >.vscode/tasks.json");
  const envrc = page.locator("article", { hasText: ".envrc" });
  await see("harmless", envrc);
  await titleStartsWith("(2) Inbox");
  await checkLayout(page);

  inGuest("echo evil >.envrc");
  await see("This has changed since it was shown", envrc);
  await press("Accept", envrc);
  await envrc.getByRole("alert").waitFor();
  assert.notEqual(onHost("cat .envrc"), "evil");
  await press("Show the new version", envrc);
  await see("evil", envrc);
  await press("Accept", envrc);
  await envrc.waitFor({ state: "detached" });
  assert.equal(onHost("cat .envrc"), "evil");
  onHost("git checkout -q .envrc"); // A later task would commit the change, and that commit would be flagged.

  // The inbox shows only the start of a long file, and so does not offer to accept it.
  assert.equal(await page.getByRole("button", { name: "Accept" }).count(), 0);
  await follow("Review all of it");

  // A later page does not approve a version whose first page the user has not seen.
  const laterPage = await page.getByRole("link", { name: "Show more of this file" }).getAttribute("href");
  inGuest("sed -i 1s/.*/evil/ .vscode/tasks.json");
  await see("This has changed since it was shown");
  await visit(laterPage);
  await see("This has changed since you began to read it");
  await press("Accept");
  await page.getByRole("alert").waitFor();
  await follow("Start again");
  await see("evil");

  await follow("Show more of this file");
  await page.locator(".row", { hasText: "400" }).last().waitFor();
  await checkLayout(page);
  await press("Reject");
  await see("You are up to date");
  assert.equal(onHost("test -e .vscode || echo absent"), "absent");
});

test("a held file that is deleted and written again is marked as changed", async () => {
  await visit("/");
  inGuest("echo harmless >.mcp.json");
  await see("harmless");
  inGuest("rm .mcp.json");
  await see("You are up to date");
  inGuest("echo swapped >.mcp.json");
  await press("Show the new version");
  await see("swapped");
  await press("Reject");
  await see("You are up to date");
});

test("a waiting connection goes on when its host is allowed, and fails when it is denied", async () => {
  for (const [host, decision, status] of [["good", "Allow", 0], ["bad", "Deny", 22]]) {
    const curl = spawn("vivarium", ["exec", "--", "curl", "-fsS", `http://${host}.example.test/`]);
    const exited = once(curl, "exit");
    await see(`${host}.example.test`);
    await checkLayout(page);
    await press(decision);
    assert.deepEqual(await exited, [status, null]);
  }
  await visit("/sandboxes/dev/network");
  await see("denied by the user");
  await checkLayout(page);
});

test("a checkpoint's diff is shown, and can be undone and redone", async () => {
  inGuest("echo wrecked >name.py");
  await follow("Undo history");
  await see("echo wrecked");
  await checkLayout(page);
  await follow("Show the diff");
  await page.locator(".row.remove", { hasText: "x = 2" }).waitFor();
  await checkLayout(page);
  // An undo removes a file before it puts the older version there, so each check waits until the action has ended.
  await press("Undo to here");
  await see("Your files are back at that checkpoint");
  await see("undo --to");
  assert.equal(onHost("cat name.py"), "import walrus\nx = 2");
  await press("Redo the latest undo");
  await see("The latest undo is taken back");
  assert.equal(onHost("cat name.py"), "wrecked");
});

test("hostile text stays text", async () => {
  const markup = '<img src="http://127.0.0.1:9/x" onerror=alert(1)><script>alert(2)</script>![a](http://127.0.0.1:9/y)';
  const name = '"><img src=x onerror=alert(3)>\u202egpj.sh';
  const id = await finishTask(`echo '${markup}' | tee '${name}'`);
  inGuest(`mkdir .vscode; echo '${markup}' >'.vscode/${name}'`);
  for (const path of ["/", "/tasks", `/tasks/${id}`, `/tasks/${id}/changes`]) {
    await visit(path);
    await see("<img src=");
    assert.equal(await page.locator("main :is(img, script, iframe, a[href*='127.0.0.1:9'])").count(), 0);
    assert(!(await page.locator("main").innerText()).includes("\u202e"), `${path} can reverse a name`);
  }
  await see("\\u202egpj.sh");
  vivarium("reject", "--all");
  await emptyInbox();
});

test("a page on another port can neither learn nor use the token", async () => {
  const received = [];
  const devServer = http.createServer((request, response) => {
    received.push(JSON.stringify([request.url, request.headers]));
    response.setHeader("Content-Type", "text/html");
    response.end(`<iframe src="${server.origin}/"></iframe>`);
  });
  await once(devServer.listen(0, "127.0.0.1"), "listening");
  const other = await page.context().newPage();
  await other.goto(`http://127.0.0.1:${devServer.address().port}/`);
  const learned = await other.evaluate(async (origin) => {
    await fetch(`${origin}/api/v1/sandboxes/dev/stop`, { method: "POST", mode: "no-cors", credentials: "include" }).catch(() => {});
    const read = await fetch(`${origin}/api/v1/tasks`, { credentials: "include" }).then(() => "read", () => "");
    return read + document.cookie + Object.values(localStorage).join();
  }, server.origin);
  assert.equal(learned, "");
  assert.equal(await other.frames()[1].locator("#app").count(), 0, "the dashboard was framed");
  await other.close();
  devServer.close();
  assert(!received.join().includes(server.token));
  assert.deepEqual(await page.context().cookies(), []);
  assert.match(vivarium("status"), /running/);
});

test("a guest's port is forwarded and linked, and the guest cannot reach the dashboard", async () => {
  const listener = spawn("vivarium", ["exec", "--", "python3", "-m", "http.server", "8123"], { stdio: "ignore" });
  await visit("/sandboxes/dev");
  await press("Forward port 8123");
  const address = await page.getByRole("link", { name: /8123/ }).getAttribute("href");
  assert.match(onHost(`curl -fsS ${address}`), /name\.py/);
  await checkLayout(page);

  const reach = (port) => inGuest(`curl -s -o /dev/null -w '%{http_code}' http://${process.env.HOST_NAME}:${port}/ || true`);
  assert.equal(reach(new URL(address).port), "200", "any other port of the host is allowed");
  assert.match(reach(new URL(server.origin).port), /^(000|403)$/);
  await follow("Network");
  await see("vivarium's own server");
  listener.kill();
  await once(listener, "exit");
});

test("many tabs stay live, and reconnect after the server is killed", async () => {
  await visit("/");
  const tabs = [];
  for (let i = 0; i < 7; i++) {
    tabs.push(await page.context().newPage());
    await tabs[i].goto(`${server.origin}/tasks`);
    await see("New task", tabs[i]);
  }
  await server.stop("SIGKILL");
  await see("Reconnecting");
  const id = await finishTask("true");
  server = await harness.startServer(server.host, { VIVARIUM_UI_TOKEN: server.token });
  await page.locator(`#finished-${id}`).waitFor();
  await tabs[6].locator(`#task-${id}`).waitFor();
  assert.equal(await page.getByText("Reconnecting").count(), 0);
  for (const tab of tabs) await tab.close();
});

test("a new token needs a new login, and the sandbox can be stopped", async () => {
  await server.stop();
  server = await harness.startServer(server.host);
  await page.getByLabel("Link or token").fill("wrong");
  await press("Sign in");
  await see("not this server's token");
  await checkLayout(page);
  await page.getByLabel("Link or token").fill(server.loginURL);
  await press("Sign in");

  // If the sandbox stopped before the agent had begun, the task would go back to the queue.
  const id = vivarium("task", "add", "-a", "sh", "echo $((6 * 7)) sheep; sleep 600");
  await eventually("the agent has begun", () => vivarium("task", "log", id).includes("42 sheep"));
  await follow("Sandboxes");
  await press("Stop");
  await press("Interrupt and stop");
  await page.locator(".badge.stopped").waitFor();
  assert.equal(showTask(id).state, "interrupted");
});
