/** Lists the findings of the latest run in the Problems pane. */

import * as vscode from "vscode";

import { DEBUG_TYPE } from "./configuration";

/** The body of a `finding` event. */
interface Finding {
  path: string;
  line: number;
  title: string;
  text: string;
}

export function registerProblems(): vscode.Disposable[] {
  const problems = vscode.languages.createDiagnosticCollection("tf-dap findings");

  function add({ path, line, title, text }: Finding): void {
    const file = vscode.Uri.file(path);
    const wholeLine = new vscode.Range(line - 1, 0, line - 1, Number.MAX_SAFE_INTEGER);
    const problem = new vscode.Diagnostic(wholeLine, text, vscode.DiagnosticSeverity.Warning);
    problem.source = `tf-dap: ${title}`;
    const earlier = problems.get(file) ?? [];
    // A step that a fault holds back stops for that fault again.
    if (!earlier.some(({ message, range }) => range.start.line === line - 1 && text.endsWith(message))) {
      problems.set(file, [...earlier, problem]);
    }
  }

  return [
    vscode.Disposable.from(problems),
    vscode.debug.registerDebugAdapterTrackerFactory(DEBUG_TYPE, {
      createDebugAdapterTracker: (session) => ({
        onWillStartSession() {
          if (!session.parentSession) {
            problems.clear();
          }
        },
        onDidSendMessage({ event, body }: { event?: string; body?: unknown }) {
          if (event === "finding") {
            add(body as Finding);
          }
        },
      }),
    }),
    // The lines of an edited file are no longer those that ran.
    vscode.workspace.onDidSaveTextDocument(({ uri }) => {
      problems.delete(uri);
    }),
  ];
}
