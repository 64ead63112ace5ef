/** Chooses the Python that runs both the server and the user's program. */

import { PVSC_EXTENSION_ID, PythonExtension } from "@vscode/python-extension";
import { execFile } from "node:child_process";
import * as path from "node:path";
import * as vscode from "vscode";

import { findOnPath } from "./files";

/** An executable and its options. */
export type Command = [string, ...string[]];

// On Windows python3 is often only a shortcut to the Store.
const USUAL_NAMES = process.platform === "win32" ? ["python", "python3"] : ["python3", "python"];
const CHECK_TIMEOUT_MS = 60_000;
const ADVICE = 'Set "python" in launch.json to an interpreter that has TensorFlow.';

/** Returns an interpreter that can run `server`, or throws an error that names the one that cannot. */
export async function chooseInterpreter(
  configured: unknown,
  folder: vscode.WorkspaceFolder | undefined,
  server: string,
): Promise<Command> {
  const [name, ...options] = parse(configured ?? (await fromPythonExtension(folder)) ?? fromPath());
  const command: Command = [locate(name, folder), ...options];
  await check(command, server);
  return command;
}

function parse(python: unknown): Command {
  const parts: unknown[] = Array.isArray(python) ? python : [python];
  if (!parts[0] || !parts.every((part) => typeof part === "string")) {
    throw new Error(`"python" must be a path or a list of strings, not ${JSON.stringify(python)}.`);
  }
  return parts as Command;
}

async function fromPythonExtension(folder: vscode.WorkspaceFolder | undefined): Promise<string | undefined> {
  if (!vscode.extensions.getExtension(PVSC_EXTENSION_ID)) {
    return undefined;
  }
  const { environments } = await PythonExtension.api();
  const active = environments.getActiveEnvironmentPath(folder);
  // The active path can be an environment's folder, not its executable.
  const executable = (await environments.resolveEnvironment(active))?.executable.uri?.fsPath;
  // A bare "python" is what that extension reports when nothing is chosen.
  return executable ?? (active.path === "python" ? undefined : active.path);
}

function fromPath(): string {
  const name = USUAL_NAMES.find((candidate) => findOnPath(candidate));
  if (!name) {
    throw new Error(`Neither python3 nor python is on PATH. ${ADVICE}`);
  }
  return name;
}

function locate(name: string, folder: vscode.WorkspaceFolder | undefined): string {
  if (path.basename(name) !== name) {
    return path.resolve(folder?.uri.fsPath ?? "", name);
  }
  const found = findOnPath(name);
  if (!found) {
    throw new Error(`The Python interpreter "${name}" is not on PATH. ${ADVICE}`);
  }
  return found;
}

/** VS Code does not show why an adapter exited, so ask the server first whether it would start. */
function check([executable, ...options]: Command, server: string): Promise<void> {
  return new Promise((resolve, reject) => {
    const limits = { timeout: CHECK_TIMEOUT_MS, windowsHide: true };
    execFile(executable, [...options, server, "--check"], limits, (error, _stdout, stderr) => {
      if (!error) {
        resolve();
        return;
      }
      const problem = error.code === "ENOENT" ? "does not exist." : `cannot be used: ${stderr.trim() || error.message}`;
      reject(new Error(`The Python interpreter "${executable}" ${problem}\n${ADVICE}`));
    });
  });
}
