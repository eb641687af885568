Target amd64-unicode
ManifestDPIAware true
RequestExecutionLevel user
SetCompressor /SOLID lzma
SetCompressorDictSize 64
Name "Lorikeet"
BrandingText "Lorikeet @VERSION@"
OutFile "packed.exe"

VIProductVersion "@VERSION@.0"
VIAddVersionKey ProductName "Lorikeet"
VIAddVersionKey ProductVersion "@VERSION@"
VIAddVersionKey FileVersion "@VERSION@"
VIAddVersionKey FileDescription "Lorikeet setup"
VIAddVersionKey LegalCopyright "@COPYRIGHT@"

!include MUI2.nsh
!include FileFunc.nsh
!include Sections.nsh
!include WinVer.nsh
!define LISTING "Software\Microsoft\Windows\CurrentVersion\Uninstall\Lorikeet"
!define CLASSES "Software\Classes"
!define MUI_ICON "lorikeet.ico"
!define MUI_UNICON "lorikeet.ico"
!define MUI_FINISHPAGE_RUN "$INSTDIR\Lorikeet.exe"
!define MUI_FINISHPAGE_RUN_TEXT "Open Lorikeet"
!define MUI_FINISHPAGE_TEXT "Lorikeet is in the Start menu. In a new terminal, the command is lorikeet."
!define MUI_COMPONENTSPAGE_NODESC
!insertmacro MUI_PAGE_INSTFILES
!insertmacro MUI_PAGE_FINISH
!define MUI_COMPONENTSPAGE_TEXT_TOP "Your conversations, models, adapters and settings are kept unless you tick them below."
!insertmacro MUI_UNPAGE_COMPONENTS
!insertmacro MUI_UNPAGE_INSTFILES
!insertmacro MUI_LANGUAGE English

; Nobody chooses this folder, so nothing of the user's is in it and it can be emptied.
!macro ChooseFolder
  StrCpy $INSTDIR "$LOCALAPPDATA\Programs\Lorikeet"
!macroend

; Windows refuses to open a library for writing while a program uses it.
!macro WaitUntilClosed
  ${DoWhile} ${FileExists} "$INSTDIR\@PYTHON@"
    ClearErrors
    FileOpen $0 "$INSTDIR\@PYTHON@" a
    ${IfNot} ${Errors}
      FileClose $0
      ${Break}
    ${EndIf}
    MessageBox MB_RETRYCANCEL|MB_ICONINFORMATION "Lorikeet is running. Close it, then choose Retry." /SD IDCANCEL IDRETRY +3
    SetErrorLevel 2
    Quit
  ${Loop}
!macroend

!macro AnnounceAssociations
  System::Call "shell32::SHChangeNotify(i 0x08000000, i 0, p 0, p 0)"
  SendMessage ${HWND_BROADCAST} ${WM_SETTINGCHANGE} 0 "STR:Environment" /TIMEOUT=2000
!macroend

Function .onInit
  ${IfNot} ${AtLeastWin10}
    MessageBox MB_ICONSTOP "Lorikeet needs Windows 10 or later." /SD IDOK
    Abort
  ${EndIf}
  !insertmacro ChooseFolder
FunctionEnd

Section
  !insertmacro WaitUntilClosed
  RMDir /r "$INSTDIR"
  SetOutPath "$INSTDIR"
  File /r "root/*"
  WriteUninstaller "$INSTDIR\Uninstall.exe"
  ; A shortcut starts in the folder that was last set, and file dialogs open there.
  SetOutPath "$PROFILE"
  CreateShortcut "$SMPROGRAMS\Lorikeet.lnk" "$INSTDIR\Lorikeet.exe" "" "" "" "" "" "@SUMMARY@"
  ExecWait '"$INSTDIR\Lorikeet.exe" -m lorikeet_setup add-command'

  WriteRegStr HKCU "${CLASSES}\Lorikeet.gguf" "" "GGUF model or adapter"
  WriteRegStr HKCU "${CLASSES}\Lorikeet.gguf\DefaultIcon" "" "$INSTDIR\Lorikeet.exe,0"
  WriteRegStr HKCU "${CLASSES}\Lorikeet.gguf\shell\open\command" "" '"$INSTDIR\Lorikeet.exe" open "%1"'
  WriteRegStr HKCU "${CLASSES}\.gguf\OpenWithProgids" "Lorikeet.gguf" ""
  ReadRegStr $0 HKCR ".gguf" ""
  ${If} $0 == ""
    WriteRegStr HKCU "${CLASSES}\.gguf" "" "Lorikeet.gguf"
  ${EndIf}

  WriteRegStr HKCU "${LISTING}" DisplayName "Lorikeet"
  WriteRegStr HKCU "${LISTING}" DisplayVersion "@VERSION@"
  WriteRegStr HKCU "${LISTING}" DisplayIcon "$INSTDIR\Lorikeet.exe"
  WriteRegStr HKCU "${LISTING}" Publisher "@AUTHORS@"
  WriteRegStr HKCU "${LISTING}" InstallLocation "$INSTDIR"
  WriteRegStr HKCU "${LISTING}" UninstallString '"$INSTDIR\Uninstall.exe"'
  WriteRegStr HKCU "${LISTING}" QuietUninstallString '"$INSTDIR\Uninstall.exe" /S'
  WriteRegDWORD HKCU "${LISTING}" EstimatedSize @KILOBYTES@
  WriteRegDWORD HKCU "${LISTING}" NoModify 1
  WriteRegDWORD HKCU "${LISTING}" NoRepair 1
  !insertmacro AnnounceAssociations
SectionEnd

Section /o "un.My conversations, models, adapters and settings" Data
  !insertmacro WaitUntilClosed
  ExecWait '"$INSTDIR\Lorikeet.exe" -m lorikeet_setup delete-data'
SectionEnd

Section "un.The program"
  SectionIn RO
  !insertmacro WaitUntilClosed
  ExecWait '"$INSTDIR\Lorikeet.exe" -m lorikeet_setup remove-command'
  Delete "$SMPROGRAMS\Lorikeet.lnk"
  DeleteRegKey HKCU "${CLASSES}\Lorikeet.gguf"
  DeleteRegValue HKCU "${CLASSES}\.gguf\OpenWithProgids" "Lorikeet.gguf"
  ReadRegStr $0 HKCU "${CLASSES}\.gguf" ""
  ${If} $0 == "Lorikeet.gguf"
    DeleteRegValue HKCU "${CLASSES}\.gguf" ""
  ${EndIf}
  DeleteRegKey /ifempty HKCU "${CLASSES}\.gguf\OpenWithProgids"
  DeleteRegKey /ifempty HKCU "${CLASSES}\.gguf"
  DeleteRegKey HKCU "${LISTING}"
  SetOutPath "$TEMP"
  RMDir /r "$INSTDIR"
  !insertmacro AnnounceAssociations
SectionEnd

Function un.onInit
  !insertmacro ChooseFolder
  ${GetParameters} $0
  ClearErrors
  ${GetOptions} $0 "/DELETEDATA" $1
  ${IfNot} ${Errors}
    !insertmacro SelectSection ${Data}
  ${EndIf}
FunctionEnd
