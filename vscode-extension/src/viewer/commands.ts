/** The View Tensor and Track Tensor commands, and the panels that they open. */

import * as vscode from "vscode";

import { DEBUG_TYPE } from "../configuration";
import { DebugEvent, Follower } from "./follower";
import { Panel } from "./panel";

/** What the Variables and Watch panes pass to a menu command. */
interface PaneRow {
  variable?: { evaluateName?: string; name?: string };
}

const DOTTED_NAME = /[\p{L}_][\p{L}\p{N}_]*(\.[\p{L}_][\p{L}\p{N}_]*)*/u;

export function registerViewer(extension: vscode.Uri): vscode.Disposable[] {
  const panels = new Set<Panel>();

  function show(session: vscode.DebugSession, expression: string): Follower {
    const open = [...panels].find(({ follower }) => follower.expression === expression && follower.canFollow(session));
    open?.reveal();
    const column = [...panels].at(-1)?.column ?? vscode.ViewColumn.Beside;
    const panel: Panel =
      open ?? new Panel(extension, new Follower(session, expression), column, () => panels.delete(panel));
    panels.add(panel);
    return panel.follower;
  }

  async function view(row?: PaneRow): Promise<void> {
    const frame = vscode.debug.activeStackItem;
    if (!(frame instanceof vscode.DebugStackFrame) || frame.session.type !== DEBUG_TYPE) {
      void vscode.window.showInformationMessage("View Tensor needs a TensorFlow Debug session that has stopped.");
      return;
    }
    const expression = row?.variable?.evaluateName ?? row?.variable?.name ?? (await askOrRead(row !== undefined));
    if (expression) {
      await show(frame.session, expression).openIn(frame.threadId, frame.frameId);
    }
  }

  async function track(): Promise<void> {
    const session = vscode.debug.activeDebugSession;
    const editor = vscode.window.activeTextEditor;
    if (session?.type !== DEBUG_TYPE || !editor) {
      void vscode.window.showInformationMessage("Track Tensor needs a TensorFlow Debug session and a line of code.");
      return;
    }
    const expression = await askOrRead(true);
    if (expression) {
      const { document, selection } = editor;
      const rest = document.lineAt(selection.end.line).text.slice(selection.end.character);
      const isAssigned = /^[\p{L}\p{N}_.,\s]*(:[^=]+|[-+*/@])?=(?!=)/u.test(rest);
      const [follower, frame] = [show(session, expression), vscode.debug.activeStackItem];
      if (frame instanceof vscode.DebugStackFrame && frame.session.id === session.id) {
        await follower.openIn(frame.threadId);
      }
      await follower.track(document.uri.fsPath, selection.start.line + 1, isAssigned);
    }
  }

  function tell(session: vscode.DebugSession, event: DebugEvent): void {
    for (const panel of panels) {
      panel.follower.hear(session, event);
    }
  }

  return [
    vscode.commands.registerCommand("tf-dap.viewTensor", view),
    vscode.commands.registerCommand("tf-dap.trackTensor", track),
    vscode.debug.registerDebugAdapterTrackerFactory(DEBUG_TYPE, {
      createDebugAdapterTracker: (session) => eventTracker(tell.bind(undefined, session)),
    }),
    vscode.debug.onDidTerminateDebugSession((session) => {
      tell(session, { event: "terminated" });
    }),
  ];
}

function eventTracker(tell: (event: DebugEvent) => void): vscode.DebugAdapterTracker {
  const edits = new Set<number | undefined>();
  return {
    onWillReceiveMessage(request: { seq: number; command?: string; arguments?: { context?: string } }) {
      if (["setVariable", "setExpression"].includes(request.command ?? "") || request.arguments?.context === "repl") {
        edits.add(request.seq);
      }
    },
    onDidSendMessage(message: DebugEvent & { request_seq?: number }) {
      if (edits.delete(message.request_seq)) {
        tell({ event: "edited" });
      } else if (message.event) {
        tell(message);
      }
    },
  };
}

/** From the editor's menu, take what is under the cursor. From the palette, offer it. */
async function askOrRead(trustCursor: boolean): Promise<string | undefined> {
  const value = underCursor();
  if (trustCursor && value) {
    return value;
  }
  return (await vscode.window.showInputBox({ prompt: "A Python expression that gives a tensor", value }))?.trim();
}

function underCursor(): string | undefined {
  const editor = vscode.window.activeTextEditor;
  if (!editor?.selection.isEmpty) {
    return editor?.document.getText(editor.selection).trim();
  }
  // On `h` in `self.h.shape`, it is `self.h`.
  const { document, selection } = editor;
  const dotted = document.getWordRangeAtPosition(selection.active, DOTTED_NAME);
  const word = document.getWordRangeAtPosition(selection.active);
  return dotted && word && document.getText(new vscode.Range(dotted.start, word.end));
}
