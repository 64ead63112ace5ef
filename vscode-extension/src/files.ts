import * as fs from "node:fs";
import * as path from "node:path";

export function isFile(file: string): boolean {
  try {
    return fs.statSync(file).isFile();
  } catch {
    return false;
  }
}

/**
 * The first program of this name on PATH. The path is absolute, because the terminal's PATH can
 * differ from ours, and links are kept, because a virtual environment's Python is one.
 */
export function findOnPath(name: string): string | undefined {
  const file = process.platform === "win32" && !name.toLowerCase().endsWith(".exe") ? `${name}.exe` : name;
  return (process.env.PATH ?? "")
    .split(path.delimiter)
    .filter((directory) => path.isAbsolute(directory))
    .map((directory) => path.join(directory, file))
    .find(isPresent);
}

function isPresent(file: string): boolean {
  try {
    // Not stat, which fails on the aliases through which Windows starts Store apps.
    return !fs.lstatSync(file).isDirectory();
  } catch {
    return false;
  }
}
